import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import measured, shared_directory
from support import assert_between, assert_equal, each
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from trainers import launch

from float8comm import CommState, Float8CommConfig, _compat, disabled
from float8comm.integrations.lightning import Float8CommCallback

PLAN = {
    "layers.*.attention.w[qkv]": ColwiseParallel(),
    "layers.*.attention.wo": RowwiseParallel(),
    "output": ColwiseParallel(output_layouts=Replicate()),
}


class Model(lightning.LightningModule):
    """Its layers do not exist yet when a callback is set up."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.losses, self.logged = layout, [], []

    def configure_model(self):
        torch.manual_seed(0)
        self.model = Llama(128, 1)
        if self.layout == "tp":
            parallelize_module(self.model, self.device_mesh["tensor_parallel"], PLAN)
        if self.layout != "ddp":
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, rows):
        loss = next_token_loss(self.model(rows[:, :-1]), rows[:, 1:])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


class Remembering(DummyLogger):
    def __init__(self, logged):
        super().__init__()
        self.logged = logged

    def log_metrics(self, metrics, step=None):
        self.logged.append(metrics)


def fit(model, callbacks, plugins=(), full_checkpoints=False, **options):
    sizes = (1, 2) if model.layout == "tp" else (2, 1)
    sharding = ModelParallelStrategy(*sizes, save_distributed_checkpoint=not full_checkpoints)
    trainer = lightning.Trainer(
        strategy=DDPStrategy() if model.layout == "ddp" else sharding,
        plugins=[TorchElasticEnvironment(), *plugins],
        accelerator="cpu",
        devices=2,
        max_epochs=3,
        callbacks=callbacks,
        logger=Remembering(model.logged),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_checkpointing=any(isinstance(c, ModelCheckpoint) for c in callbacks),
    )
    rows = torch.randint(256, (16, 33), generator=torch.Generator().manual_seed(0))
    with measured() as sent:
        trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=4), **options)
    return sent


def _trains(layout):
    plain = fit(exact := Model(layout), [])
    sent = fit(model := Model(layout), [Float8CommCallback("fp8", min_bytes=0)])
    torch.testing.assert_close(model.losses, exact.losses, rtol=0.002, atol=0)
    assert_between(sent.wire / plain.wire, 0.15, 0.6)  # of fp32
    if layout == "tp":
        calls = {name: row.calls / 12 for name, row in sent.traffic.operations.items()}
        assert calls["all_reduce"] == 4 and "all_gather" not in calls  # none is the head's
    shares = [metrics["float8comm/bytes_share"] for metrics in model.logged]
    assert shares and all(0.2 < share < 0.5 for share in shares)


@parameterized.expand(each("ddp", "fsdp2", "tp"))
def test_each_layout_is_compressed(layout):
    launch(_trains, layout)


def _resumes(layout):
    def train(folder, **options):
        saving = ModelCheckpoint(folder, "{epoch}", monitor="step", mode="max", save_top_k=2)
        callbacks = [Float8CommCallback(Float8CommConfig(error_feedback=True)), saving]
        fit(model := Model(layout), callbacks, **options)
        return [_compat.local_tensor(p) for p in model.parameters()]

    with shared_directory() as folder, shared_directory() as other:
        unbroken = train(folder)
        kept = [f"epoch={n}.ckpt{end}" for n in (1, 2) for end in ("", ".float8comm")]
        assert sorted(path.name for path in folder.iterdir()) == kept
        assert_equal(train(other, ckpt_path=folder / kept[0]), unbroken)


@parameterized.expand(each("ddp", "fsdp2"))
def test_a_resumed_run_with_error_feedback_equals_an_unbroken_one(layout):
    launch(_resumes, layout)


def _saves_in_a_batch():
    def save(*_):
        model.trainer.save_checkpoint(folder / "full.ckpt")
        with disabled():
            weights.update({name: p.full_tensor() + 0 for name, p in model.state_dict().items()})

    model, weights = Model("tp"), {}
    model.on_before_backward = save
    with shared_directory() as folder:
        sent = fit(model, [Float8CommCallback(min_bytes=0)], full_checkpoints=True)
        saved = torch.load(folder / "full.ckpt")["state_dict"]
    assert_equal([saved[name] for name in weights], list(weights.values()))
    assert sent.traffic.operations["all_reduce"].calls == 4 * 12  # backward is still compressed


def test_a_full_checkpoint_in_the_middle_of_a_batch_is_exact():
    launch(_saves_in_a_batch)


def _follows_the_loss_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=2)
    callback = Float8CommCallback(Float8CommConfig(error_feedback=True))
    model, scales = Model("ddp"), []

    def look(*_):
        (counts,) = CommState(model.trainer.model).state_dict()["counts"]["replicate"].values()
        scales.append(counts["loss_scale"])

    model.on_train_batch_end = look
    fit(model, [callback], [MixedPrecision("16-mixed", "cpu", scaler)])
    assert scales == [2, 2, 4, 4, 8, 8]


def test_residuals_follow_the_loss_scale():
    launch(_follows_the_loss_scale)

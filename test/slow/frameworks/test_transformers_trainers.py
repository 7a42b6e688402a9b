import pytest
import torch
from parameterized import parameterized
from ranks import measured, shared_directory
from support import assert_between, assert_equal, each
from trainers import FSDP2, launch, losses_of, new_model, new_trainer

from float8comm import DelayedScaling, Float8CommConfig, _compat, track
from float8comm.distributed.interception import regions
from float8comm.integrations.transformers import enable

LAYOUTS = {
    "ddp": (2, {}),
    "fsdp2": (2, {"fsdp_size": 2}),
    "tp": (2, {"tp_size": 2}),
    "fsdp2_tp": (4, {"fsdp_size": 2, "tp_size": 2}),
    "experts": (2, {"kind": "mixtral", "fsdp_size": 2, "ep_size": 2}),
}


def _trains(options):
    def train(is_enabled):
        trainer = new_trainer(new_model(folder, **options), folder, gradient_accumulation_steps=2)
        if is_enabled:
            enable(trainer, min_bytes=1 << 12)
        with measured() as sent:
            trainer.train()
        return [*losses_of(trainer), trainer.evaluate()["eval_loss"]], sent

    with shared_directory() as folder:
        (exact, plain), (losses, sent) = train(False), train(True)
    torch.testing.assert_close(losses, exact, rtol=0.002, atol=0)
    assert_between(sent.wire / plain.wire, 0.15, 0.5)  # of fp32
    assert ("all_to_all" in sent.traffic.operations) == ("ep_size" in options)


@parameterized.expand(LAYOUTS.values())
def test_each_layout_is_compressed(size, options):
    launch(_trains, options, size=size)


def _head_is_exact(has_checkpoints):
    with shared_directory() as folder:
        model = new_model(folder, tp_size=2)
        trainer = new_trainer(model, folder, max_steps=1, gradient_checkpointing=has_checkpoints)
        enable(trainer, min_bytes=0)
        with track() as traffic:
            trainer.train()
        # The embedding's sum, and each layer's two forward and five backward. None is the head's.
        assert "all_gather" not in traffic.operations
        assert traffic.operations["all_reduce"].calls == 1 + 2 * (7 + has_checkpoints)
        share = trainer.state.log_history[0]["float8comm/bytes_share"]
        assert share == pytest.approx(traffic.bytes_sent / traffic.bytes_uncompressed)

        model.model.layers[0].register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            trainer.train()
        assert regions.current() is None


@parameterized.expand(each(False, True))
def test_the_head_is_exact_and_an_error_leaves_nothing(has_checkpoints):
    launch(_head_is_exact, has_checkpoints)


def _resumes_sharded():
    def train(**options):
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer = new_trainer(new_model(folder), folder, **saving, **FSDP2)
        enable(trainer, Float8CommConfig(error_feedback=True, weight_scaling=DelayedScaling()))
        with track() as traffic:
            trainer.train(**options)
        assert set(traffic.operations) >= {"fsdp all_gather", "fsdp reduce_scatter"}
        assert traffic.bytes_sent < 0.4 * traffic.bytes_uncompressed
        return [_compat.local_tensor(p) for p in trainer.model.parameters()]

    with shared_directory() as folder:
        unbroken = train()
        assert_equal(train(resume_from_checkpoint=str(folder / "checkpoint-2")), unbroken)


def test_a_sharded_trainer_resumes():
    launch(_resumes_sharded)


def _compiled():
    with shared_directory() as folder:
        model = new_model(folder, tp_size=2)
        trainer = new_trainer(model, folder, torch_compile=True, torch_compile_backend="eager")
        enable(trainer, min_bytes=0)
        with track() as traffic:
            trainer.train()
        with torch.compiler.set_stance("fail_on_recompile"):
            trainer.train()
    assert "all_gather" not in traffic.operations  # the head's logits
    assert traffic.operations["all_reduce"].calls == 4 * 15


def test_a_compiled_model():
    launch(_compiled)

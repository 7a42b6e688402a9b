"""Under ``run``, each trainer's own command sends the bytes that its one line gives."""

import importlib.util
import json
import re

import pytest
from commands import ROOT, output_of, results_in, run
from test_trl import new_tokenizer
from trainers import new_model

RUN = "-m", "float8comm", "run"
# Python imports this as it starts. It only makes CPUs pass for GPUs, and reports on the run.
OBSERVER = """
import atexit, hashlib, json, os, sys

def observe():
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    import float8comm

    def note_bits(optimizer, *_):
        parameters = [p.detach() for group in optimizer.param_groups for p in group["params"]]
        local = [float8comm._compat.local_tensor(p).float().numpy().tobytes() for p in parameters]
        result.update(bits=hashlib.sha1(b"".join(local)).hexdigest(), bytes=traffic.bytes_sent)

    observe.block, result = float8comm.track(), {}
    traffic = observe.block.__enter__()
    register_optimizer_step_post_hook(note_bits)
    if os.environ["RANK"] == "0":
        atexit.register(lambda: print("\\nresult", json.dumps(result), flush=True))

if "RANK" in os.environ:
    observe()
    exec(os.environ["ON_CPU"])
"""
ACCELERATE_ON_CPU = """
import accelerate, transformers
finish = transformers.TrainingArguments.__post_init__
def offer_fsdp(self):
    finish(self)
    self.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
transformers.TrainingArguments.__post_init__ = offer_fsdp
"""
TRL_WITH_THE_LINE = """
import runpy, sys, transformers
from float8comm.integrations.transformers import enable
train, recipe = transformers.Trainer.train, sys.argv.pop(1)
transformers.Trainer.train = lambda self, **how: enable(self, recipe) or train(self, **how)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
TRAINER = """
import sys, transformers
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from float8comm.integrations.transformers import enable
from trainers import new_model, new_trainer

class OwnHook(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        trainer.model_wrapped.register_comm_hook(None, fp16_compress_hook)

trainer = new_trainer(new_model("out"), "out")
exec(sys.argv[1])
trainer.train()
"""
LIGHTNING = """
import sys, lightning, torch
from lightning.pytorch.strategies import ModelParallelStrategy
from float8comm.integrations.lightning import Float8CommCallback
from test_lightning import Model

layout, *line = sys.argv[1:]
split = 2 if layout == "tp" else 1
strategy = "ddp" if layout == "ddp" else ModelParallelStrategy(2 // split, split)
callbacks = [Float8CommCallback(recipe) for recipe in line]
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(strategy=strategy, devices=2, max_steps=3, callbacks=callbacks, **quiet)
torch.manual_seed(0)
batch = 32 if layout == "tp" else 4  # so that activations reach activation_min_bytes
trainer.fit(Model(layout), torch.utils.data.DataLoader(torch.randint(256, (96, 65)), batch))
"""
TORCHTITAN_RECIPES = """
import os
from with_torchtitan import enable, small_recipe

def stock():
    return small_recipe(os.environ["LAYOUT"], 3, 4096, os.environ["FOLDER"])

def fp8():
    return enable(stock(), "fp8")

def lossless():
    return enable(stock(), "lossless")
"""


@pytest.fixture
def observed(tmp_path):
    """Returns a function that runs a command on two ranks, and gives rank 0's bytes and bits."""
    (tmp_path / "sitecustomize.py").write_text(OBSERVER)
    names = "", "examples", "benchmarks", "test", "test/slow/frameworks"
    folders = tmp_path, *(ROOT / name for name in names)
    shared = {"PYTHONPATH": ":".join(map(str, folders)), "ON_CPU": "", "HF_HUB_OFFLINE": "1"}
    shared["HF_HOME"] = str(tmp_path / "cache")

    def result_of(*command, **variables):
        (result,) = results_in(output_of(*command, ranks=2, cwd=tmp_path, **shared | variables))
        print(command[:6], result)
        return result

    result_of.variables = shared
    return result_of


@pytest.mark.parametrize("recipe", ["accurate", "lossless"])
@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_trl(tmp_path, observed, command, recipe):
    start, data, module = tmp_path / "start", tmp_path / "data", f"trl.scripts.{command}"
    new_model(tmp_path).save_pretrained(start), new_tokenizer().save_pretrained(start)
    rows = [
        {"text": f"{n} + {n} is {2 * n}"}
        if command == "sft"
        else {"prompt": f"{n} + {n} is", "chosen": f" {2 * n}", "rejected": f" not {n}"}
        for n in range(64)
    ]
    data.mkdir()
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"model_name_or_path": str(start), "dataset_name": str(data), "output_dir": "out"}
    settings |= {"max_steps": 3, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    settings |= {"fsdp": True, "fsdp_config": "fsdp.json", "report_to": "none"}
    (tmp_path / "fsdp.json").write_text('{"version": 2, "cpu_ram_efficient_loading": false}')
    (tmp_path / "train.yaml").write_text(json.dumps(settings))
    (tmp_path / "line.py").write_text(TRL_WITH_THE_LINE)
    words, on_cpu = (module, "--config", "train.yaml"), {"ON_CPU": ACCELERATE_ON_CPU}
    found = observed(*RUN, recipe, "-m", *words, **on_cpu)
    assert found == observed("line.py", recipe, *words, **on_cpu) and found["bytes"] > 0
    if recipe == "lossless":
        assert found["bits"] == observed("-m", *words, **on_cpu)["bits"]


@pytest.mark.parametrize(
    ("layout", "recipe"), [("ddp", "fp8"), ("fsdp2", "fp8"), ("fsdp2", "lossless"), ("tp", "fp8")]
)
def test_lightning(tmp_path, observed, layout, recipe):
    (tmp_path / "fit.py").write_text(LIGHTNING)
    found = observed(*RUN, recipe, "fit.py", layout)
    assert found == observed("fit.py", layout, recipe) and found["bytes"] > 0
    if recipe == "lossless":
        assert found["bits"] == observed("fit.py", layout)["bits"]


def test_the_ranks_that_lightning_starts_itself_train_exact(tmp_path, observed):
    (tmp_path / "fit.py").write_text(LIGHTNING)
    done = run(*RUN, "fp8", "fit.py", "ddp", cwd=tmp_path, **observed.variables)
    assert done.returncode == 0 and "use torchrun" in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan")
@pytest.mark.parametrize(
    ("layout", "recipe"), [("fsdp2", "fp8"), ("fsdp2", "lossless"), ("tp", "fp8")]
)
def test_torchtitan(tmp_path, observed, layout, recipe):
    (tmp_path / "recipes.py").write_text(TORCHTITAN_RECIPES)
    train = "-m", "torchtitan.train", "--module", "recipes", "--config"
    variables = {"LAYOUT": layout, "FOLDER": str(tmp_path), "ON_CPU": "import torchtitan_on_cpu"}
    found = observed(*RUN, recipe, *train, "stock", **variables)
    assert found == observed(*train, recipe, **variables) and found["bytes"] > 0
    if recipe == "lossless":
        assert found["bits"] == observed(*train, "stock", **variables)["bits"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("trainer.add_callback(OwnHook)", "keeps the comm hook"),
        ("enable(trainer, 'fp8')", "keeps the script's own quantize_"),
        ("trainer.is_deepspeed_enabled = True; trainer._inner_training_loop = dict", "DeepSpeed"),
    ],
)
def test_a_trainer_that_cannot_get_the_recipe_runs_and_says_why(tmp_path, observed, change, words):
    (tmp_path / "train.py").write_text(TRAINER)
    done = run(*RUN, "4bit", "train.py", change, ranks=2, cwd=tmp_path, **observed.variables)
    assert done.returncode == 0, done.stderr
    assert re.search(f'"4bit" compressed nothing, since .*{words}', done.stderr)
    assert "enable" in change or not results_in(done.stdout)[0].get("bytes")

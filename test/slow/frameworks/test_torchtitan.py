import importlib.util
import json
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from commands import output_of
from ranks import in_new_process, measured
from support import assert_between, assert_equal
from trainers import launch

from float8comm import AutoScaling, Float8CommConfig, WireFormat, _compat

# Only other processes import it, since the example replaces some of PyTorch's kernels.
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torchtitan"), reason="needs requirements/frameworks.txt"
)
# What all eight ranks send in four steps if only the head and the loss keep exact activations.
BYTES_IN_3D = 36_851_204


def uneven_all_to_all(outputs, inputs, group=None, async_op=False):
    """For the exact run: gloo's own list form takes only one shape."""
    out, rows = torch.cat(outputs), [len(tensor) for tensor in outputs]
    dist.all_to_all_single(out, torch.cat(inputs), rows, [len(x) for x in inputs], group)
    torch._foreach_copy_(outputs, out.split(rows))
    return dist.barrier(group, async_op=async_op)


def _train(folder, layout, config, load_step):
    from with_torchtitan import enable, small_recipe

    # isort: split
    from torchtitan.components.checkpointer import CheckpointManager

    recipe, logged = small_recipe(layout, 4, 1024 if layout == "cp" else 512, str(folder)), []
    if load_step is not None:
        recipe.checkpointer = CheckpointManager.Config(
            interval=2, load_step=load_step, last_save_model_only=False
        )
    if config is None:
        dist.all_to_all = uneven_all_to_all
    else:
        recipe = enable(recipe, config, min_bytes=1 << 16)
        assert "WireFormat" in json.dumps(recipe.to_dict()["float8comm"])
    trainer = recipe.build()
    warnings.filterwarnings("error", ".*(quantize_|stays exact)")  # no traffic may be left exact
    trainer.metrics_processor.logger.log = lambda metrics, _: logged.append(metrics)
    with measured() as sent:
        trainer.train()
    trainer.close()
    dist.all_reduce(all_ranks := torch.tensor(sent.wire))
    sent.wire_of_all_ranks = all_ranks.item()
    weights = [_compat.local_tensor(p).detach() for p in trainer.engine.model_parts[0].parameters()]
    losses = [metrics["loss_metrics/global_avg_loss"] for metrics in logged]
    assert config is None or all(0.2 < m["float8comm/bytes_share"] < 0.8 for m in logged)
    if dist.get_rank() == dist.get_world_size() - 1:  # the last pipeline stage has the loss
        torch.save((losses, sent, weights), folder / "result")


def train(folder, layout, config, size=2, load_step=None):
    """torchtitan builds only one trainer in a process."""
    launch(_train, folder, layout, config, load_step, size=size)
    return torch.load(folder / "result", weights_only=False)


@pytest.mark.parametrize(
    ("layout", "size", "operations"),
    [
        ("fsdp2", 2, []),
        ("hsdp", 4, ["fsdp all_reduce"]),
        ("tp", 4, ["all_gather", "reduce_scatter"]),
        ("cp", 2, ["all_to_all"]),
        ("3d", 8, ["all_gather", "reduce_scatter", "pipeline gradients"]),
        ("moe", 4, ["all_to_all"]),
    ],
)
def test_each_layout_is_compressed(tmp_path, layout, size, operations):
    exact, plain, _ = train(tmp_path, layout, None, size)
    losses, sent, _ = train(tmp_path, layout, "fp8", size)
    print(f"{sent.traffic}\n{sent.wire / plain.wire:.3f} of the bytes")
    torch.testing.assert_close(losses, exact, rtol=0.005, atol=0)
    assert_between(sent.wire / plain.wire, 0.15, 0.6)
    for name in "fsdp all_gather", "fsdp reduce_scatter", *operations:
        row = sent.traffic.operations[name]
        # The embedding and the head, which travel exact, are a fifth of these small models.
        # In the last stage of a pipeline, the head is a third.
        limit = 0.76 if (layout, name) == ("3d", "fsdp all_gather") else 0.65
        assert row.bytes_sent < limit * row.bytes_uncompressed, name
    if layout == "3d":
        assert sent.wire_of_all_ranks <= 1.03 * BYTES_IN_3D
    if layout == "tp":  # in each step: two blocks' halves both ways, and the embedding's gradient
        assert sent.traffic.operations["all_gather"].calls == 4 * (
            2 * 4 + 1
        )  # not the head's input


def test_a_resumed_run_with_error_feedback_equals_an_unbroken_one(tmp_path):
    config = Float8CommConfig(error_feedback=True)
    losses, _, unbroken = train(tmp_path, "fsdp2", config, load_step=-1)
    last_losses, _, resumed = train(tmp_path, "fsdp2", config, load_step=2)
    assert last_losses == losses[2:]
    assert_equal(resumed, unbroken)


def _refusals():
    from with_torchtitan import enable, small_recipe

    from float8comm.integrations import torchtitan

    recipe = small_recipe("fsdp2", 1, 512, "unused")
    with pytest.raises(TypeError, match="torchtitan's own Trainer"):
        enable(recipe.model)
    recipe.training.disable_cuda_graphs, torchtitan.cuda_graphs_supported = False, lambda: True
    for option, config in {
        "error_feedback": Float8CommConfig(error_feedback=True),
        "weight_deltas": "4bit",
        "grad_scaling": Float8CommConfig(grad_scaling=AutoScaling()),
        "stochastic rounding": Float8CommConfig(grad_format=WireFormat(rounding="stochastic")),
    }.items():
        with pytest.raises(ValueError, match=f"CUDA graphs .* rules out {option}"):
            enable(recipe, config).build()


def test_what_cuda_graphs_rule_out_is_refused():
    in_new_process(_refusals)


def _stages_of_its_own(folder):
    from with_torchtitan import enable, small_recipe

    # isort: split
    from torch.distributed.pipelining import PipelineStage
    from torchtitan.distributed import pipeline_parallel

    build = pipeline_parallel._build_pipeline_schedule

    def with_rebuilt_stages(*, stages, **options):  # as Kimi K3 does
        own = [
            PipelineStage(s.submod, s.stage_index, s.num_stages, s.device, group=s.group)
            for s in stages
        ]
        return build(stages=own, **options)

    pipeline_parallel._build_pipeline_schedule = with_rebuilt_stages
    with pytest.warns(UserWarning, match="replaces its pipeline stages with PipelineStage"):
        enable(small_recipe("3d", 1, 512, str(folder)), "fp8").build().close()


def test_a_model_that_replaces_our_stages_warns(tmp_path):
    launch(_stages_of_its_own, tmp_path, size=8)


def test_the_example():
    out = output_of("examples/with_torchtitan.py", "--steps", 2, "--layout", "tp", ranks=4)
    assert 0.4 < float(re.search(r"^total .* (\S+)$", out, re.MULTILINE)[1]) < 0.6


@pytest.mark.gpu
def test_it_can_be_imported_beside_torchaos_kernels():
    code = "import float8comm.integrations.torchtitan, triton; print(triton.autotune.__module__)"
    assert output_of("-c", code).split()[-1] == "triton.runtime.autotuner"


def test_as_a_module_it_is_torchtitans_launcher():
    assert "--module" in output_of("-m", "float8comm.integrations.torchtitan", "--help")

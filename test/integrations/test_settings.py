import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, topology
from stock_styles import calls_of, parallel_block

from float8comm import Float8CommConfig, WireFormat, track
from float8comm.integrations.settings import ACROSS_NODES, Settings

pytestmark = pytest.mark.off_route


@on_ranks(2, backend="strict")
def test_activations_inside_a_node_stay_exact_unless_a_format_is_passed():
    def is_compressed(nodes, config=None, format=ACROSS_NODES):
        settings = Settings(config, None, format, 0)
        settings.quantize_(model := parallel_block(False), is_sharded=False, has_activations=True)
        with topology(nodes), track() as traffic, torch.no_grad():
            model(torch.ones(64, 256).bfloat16()) + 0
        dist.barrier()
        return "all_reduce" in calls_of(traffic)

    assert is_compressed([0, 1]) and not is_compressed([0, 0]) and not is_compressed(None)
    assert is_compressed([0, 0], format=WireFormat())
    assert is_compressed([0, 0], Float8CommConfig(activation_format=WireFormat()))
    assert not is_compressed([0, 1], format=None)
    assert not is_compressed([0, 1], "lossless") and is_compressed([0, 1], "4bit")
    assert is_compressed([0, 1], "lossless", WireFormat())


def test_a_filter_chooses_the_weights():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    settings = Settings("fp8", lambda _, name: name == "1", ACROSS_NODES, None)
    settings.quantize_(model, is_sharded=True, has_activations=False)
    assert ["Float8Comm" in repr(layer) for layer in model] == [False, True]
    with pytest.raises(TypeError, match="filter_fn"):
        Settings(None, "layers", ACROSS_NODES, None)

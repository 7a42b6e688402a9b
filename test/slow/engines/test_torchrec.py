import pytest
import torch
import torch.distributed as dist
from engines import ACTIVATIONS_ALONE, STEPS, assert_compressed, needs, warns_once
from ranks import measured
from support import assert_equal, assert_near
from torch import nn
from trainers import launch

from float8comm import quantize_

pytestmark = needs("torchrec")
WARNING = "TorchRec", "qcomm_codecs_registry"
TABLES, ROWS, WIDTH, BATCH, IDS = ("a", "b"), 512, 128, 256, 16


class Tower(nn.Module):
    def __init__(self):
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

        super().__init__()
        tables = [EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in TABLES]
        self.tables = EmbeddingBagCollection(tables, is_weighted=True, device=torch.device("meta"))
        self.dense = nn.Linear(len(TABLES) * WIDTH, WIDTH)

    def forward(self, features):
        return self.dense(self.tables(features).values())


class Model(nn.Module):
    """Its tables lie inside a block, where an ``activation_format`` sees all that they send."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList([Tower()])

    def forward(self, features):
        return self.towers[0](features)


def sharded(model, sharding, codecs=None):
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs)
    places = {"table_wise": [{"rank": 0}, {"rank": 1}], "column_wise": [{"ranks": [0, 1]}] * 2}
    ways = [getattr(sharding_plan, sharding)(**place) for place in places.get(sharding, [{}] * 2)]
    plan = sharding_plan.construct_module_sharding_plan(
        model.towers[0].tables, dict(zip(TABLES, ways, strict=True)), sharder, device_type="cpu"
    )
    return DistributedModelParallel(
        model, plan=ShardingPlan({"towers.0.tables": plan}), sharders=[sharder]
    )


def features(step):
    from torchrec import KeyedJaggedTensor

    random = torch.Generator().manual_seed(2 * step + dist.get_rank())
    count = len(TABLES) * BATCH
    return KeyedJaggedTensor(
        list(TABLES),
        torch.randint(ROWS, (count * IDS,), generator=random),
        weights=torch.rand(count * IDS, generator=random),
        lengths=torch.full((count,), IDS),
    )


def train(sharding, config):
    """Returns this rank's parameters, and the weights for each id that its tables were given."""
    from torchrec.distributed.types import ShardedTensor

    model, received = Model(), []
    if config:
        quantize_(model, config)
    wrapped = sharded(model, sharding)
    tables = model.towers[0].tables
    compute = tables.compute_and_output_dist

    def recording(context, inputs):
        received.extend(part.weights().clone() for part in inputs)
        return compute(context, inputs)

    tables.compute_and_output_dist = recording
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)  # sharded tables update themselves
    for step in range(STEPS):
        optimizer.zero_grad()
        wrapped(features(step)).square().mean().backward()
        optimizer.step()
    assert len(received) == STEPS
    parameters = []
    for value in wrapped.state_dict().values():
        is_sharded = isinstance(value, ShardedTensor)
        parameters += [shard.tensor for shard in value.local_shards()] if is_sharded else [value]
    return parameters, received


def _bits(sharding):
    expected, sent = train(sharding, None)
    with warns_once(*WARNING):
        found, received = train(sharding, ACTIVATIONS_ALONE)
        assert_equal(received, sent)
        if sharding != "row_wise":  # which sums partial embeddings, and those are activations
            assert_equal(found, expected)


@pytest.mark.parametrize("sharding", ["data_parallel", "table_wise", "column_wise", "row_wise"])
def test_parameters_and_inputs_keep_stocks_bits(sharding):
    launch(_bits, sharding)


def _advice():
    from torchrec.distributed import fbgemm_qcomm_codec as codec

    def step(codecs):
        quantize_(model := Model(), "fp8")
        wrapped = sharded(model, "table_wise", codecs)
        with measured() as sent:
            (out := wrapped(features(0))).sum().backward()
        assert_compressed(sent.traffic, "ddp all_reduce")
        return out, sent.wire

    with warns_once(*WARNING):
        expected, plain = step(None)
    halves = codec.QCommsConfig(codec.CommType.FP16, codec.CommType.FP16)
    with warns_once():
        found, sent = step(codec.get_qcomm_codecs_registry(halves, device=torch.device("cpu")))
    assert_near(found, expected, 0.01)
    pooled_bytes = 2 * BATCH * WIDTH * 4  # one table's for the other rank, and their gradients
    assert plain - sent > 0.45 * pooled_bytes


def test_dense_gradients_are_compressed_and_the_advice_works():
    launch(_advice)

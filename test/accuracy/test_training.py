"""Short runs on real text, beside the plain run. A poor format must fail each threshold."""

from functools import cache, partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import trainer
from experts import MixtureOfExperts
from llama import Llama
from pipeline_parallel import pipelined
from ranks import on_ranks
from support import error, expand
from tensor_parallel import parallelize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from training import shard

from float8comm import Float8CommConfig, PerTensor, WireFormat, quantize_
from float8comm.distributed import functional

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

CPU, STEPS = torch.device("cpu"), 30
POOR = WireFormat(torch.int4, PerTensor())
# The change in held-out loss, and the relative error of how the weights moved.
THRESHOLDS = {"fp8": (0.001, 0.05), "accurate": (0.0005, 0.02), "4bit": (0.005, 0.14)}


def config_of(recipe):
    if recipe == "poor":
        return Float8CommConfig(weight_format=POOR, grad_format=POOR)
    return Float8CommConfig.from_recipe_name(recipe)


def formats_of(recipe, *names):
    """A recipe leaves activations alone, so they borrow its most accurate format."""
    option = "weight_format" if recipe == "accurate" else "grad_format"
    return dict.fromkeys(names, getattr(config_of(recipe), option)) if recipe else {}


def data_parallel(wrap, recipe):
    model = Llama(64, 1)
    if recipe:
        quantize_(model, config_of(recipe))
    return trainer.run_of(wrap(model), dist.get_rank())


def hybrid(model):
    return shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))


def tensor_parallel(recipe):
    mesh, formats = (
        init_device_mesh("cpu", (2,)),
        formats_of(recipe, "gather_format", "reduce_format"),
    )
    return trainer.run_of(parallelize(Llama(64, 1), mesh, bool(recipe), **formats), data_rank=0)


def pipeline_parallel(recipe):
    stage = Llama(64, 2).stage(dist.get_rank(), 2)
    return pipelined(stage, bool(recipe), CPU, **formats_of(recipe, "format", "grad_format"))


def expert_parallel(recipe):
    ours = partial(functional.all_to_all_single, **formats_of(recipe, "format", "grad_format"))
    model, mesh = Llama(64, 1, MixtureOfExperts), init_device_mesh("cpu", (2,))
    all_to_all = ours if recipe else funcol.all_to_all_single_autograd
    model.layers[0].feed_forward.spread_over(mesh, all_to_all)
    return trainer.run_of(model, data_rank=0)


BUILDERS = {
    "fsdp2": partial(data_parallel, shard),
    "hsdp": partial(data_parallel, hybrid),
    "ddp": partial(data_parallel, DDP),
    "tensor": tensor_parallel,
    "pipeline": pipeline_parallel,
    "expert": expert_parallel,
}


@cache
def trained(kind, recipe):
    """The result, and how this rank's weights moved."""
    torch.manual_seed(0)
    run = BUILDERS[kind](recipe)
    run = run._replace(parameters=list(run.parameters))

    def weights():
        own = (p.to_local() if isinstance(p, DTensor) else p for p in run.parameters)
        return torch.cat([p.detach().flatten() for p in own])

    before, text = weights(), trainer.bytes_of(trainer.read_text(None))
    result = trainer.train(run, text[:12_000], STEPS, batch=4, context=32)
    return result, weights() - before


def check(kind, recipe):
    (plain, expected), (most_loss, most_error) = trained(kind, None), THRESHOLDS[recipe]
    (ours, moved), (poor, poorly_moved) = trained(kind, recipe), trained(kind, "poor")
    assert ours.bytes_sent < 0.4 * ours.bytes_uncompressed
    assert error(moved, expected) <= most_error < error(poorly_moved, expected)
    if trainer.is_reporting():
        assert abs(ours.loss / plain.loss - 1) <= most_loss < poor.loss / plain.loss - 1


def cases(kinds, recipes, quick=()):
    return expand(quick, slow=[case for case in product(kinds, recipes) if case not in quick])


@cases(["fsdp2", "ddp"], THRESHOLDS, quick=[("fsdp2", "fp8")])
@on_ranks(2)
def test_data_parallelism(kind, recipe):
    check(kind, recipe)


@cases(["hsdp"], THRESHOLDS)
@on_ranks(4)
def test_hybrid_sharding(kind, recipe):
    check(kind, recipe)


@cases(["tensor", "pipeline", "expert"], ["fp8", "accurate"], quick=[("pipeline", "fp8")])
@on_ranks(2)
def test_activations(kind, recipe):
    check(kind, recipe)

import copy
import gc
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from parameterized import parameterized
from ranks import (
    DEVICE,
    assert_same_on_all_ranks,
    measured,
    on_own_ranks,
    on_ranks,
    signal_through_store,
    topology,
    wait_in_store,
)
from stock_styles import (
    WITH_HEAD,
    WITHOUT_HEAD,
    assert_halved_only_inside,
    block_step,
    calling,
    calls_of,
    everything,
    parallel_block,
)
from support import assert_between, assert_equal, assert_near, each, gather, randn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import float8comm
import float8comm.distributed as dist8
from float8comm import Float8CommConfig, PerBlock, PerRow, WireFormat, _compat, quantize_
from float8comm._compat import c10d_operators
from float8comm.distributed import compress_collectives
from float8comm.distributed.collectives.interception import compressed_group_names


def own(*shape, dtype=torch.bfloat16):
    return randn(*shape, seed=dist.get_rank(), dtype=dtype)


def waited(work):
    if work is not None:
        work.wait()


def all_reduce(api, x, **options):
    waited(api.all_reduce(x := x.clone(), **options))
    return x


def all_gather_single(api, x, **options):
    out = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
    call = getattr(api, "all_gather_single", api.all_gather_into_tensor)
    waited(call(out, x, **options))
    return out


def all_gather(api, x, **options):
    outs = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    waited(api.all_gather(outs, x, **options))
    return torch.cat(outs)


def reduce_scatter_single(api, x, **options):
    out = torch.empty_like(x.chunk(dist.get_world_size())[0])
    call = getattr(api, "reduce_scatter_single", api.reduce_scatter_tensor)
    waited(call(out, x, **options))
    return out


def reduce_scatter(api, x, **options):
    parts = list(x.chunk(dist.get_world_size()))
    waited(api.reduce_scatter(out := torch.empty_like(parts[0]), parts, **options))
    return out


def all_to_all_single(api, x, **options):
    waited(api.all_to_all_single(out := torch.empty_like(x), x, **options))
    return out


def all_to_all(api, x, **options):
    out, ranks = torch.empty_like(x), dist.get_world_size()
    waited(api.all_to_all(list(out.chunk(ranks)), list(x.chunk(ranks)), **options))
    return out


SINGLE = [all_reduce, all_gather_single, reduce_scatter_single, all_to_all_single]


@parameterized.expand(each(*SINGLE, all_gather, reduce_scatter, all_to_all))
@on_ranks(2, 4)
def test_a_call_equals_its_drop_in_form(call):
    x, format = own(512, 256), WireFormat(torch.int8, PerRow())
    with topology([0, 0, 1, 1][: dist.get_world_size()]):
        call(dist8, x)
        for options in {}, {"format": format}:
            with measured() as expected:
                result = call(dist8, x, **options)
            for async_op in False, True:
                with measured() as sent, everything(**options):
                    assert_equal(call(dist, x, async_op=async_op), result)
                assert sent.traffic.operations == expected.traffic.operations
                assert_between(sent.wire / expected.wire, 0.98, 1.02)


@on_ranks(2)
def test_what_stays_exact():
    x, other = own(512, 256), dist.new_group([0, 1])

    def broadcast():
        dist.broadcast(y := x.clone(), 0)
        return y

    cases = [
        *(partial(call, dist, x[:4]) for call in SINGLE),
        *(partial(call, dist, x.view(-1, 8)) for call in SINGLE),
        *(partial(call, dist, x.double()) for call in SINGLE),
        *(partial(call, dist, x, group=other) for call in SINGLE),
        partial(all_reduce, dist, (x * 1000).int()),
        partial(all_reduce, dist, x, op=dist.ReduceOp.MAX),
        partial(all_reduce, dist, x[0, 0]),
        broadcast,
    ]
    for case in cases:
        expected = case()
        with float8comm.track() as traffic, compress_collectives(None, min_bytes=1 << 16):
            assert_equal(case(), expected)
        ((name, row),) = traffic.operations.items()
        assert name.endswith("(exact)") and row.bytes_sent == row.bytes_uncompressed
    for call in SINGLE:
        with float8comm.track() as expected:
            result = call(dist8, x, format=None)
        with float8comm.track() as traffic, everything(), float8comm.disabled():
            assert_equal(call(dist, x), result)
        assert traffic.bytes_sent == expected.bytes_sent


@on_ranks(2)
def test_ranks_decide_alike_in_an_uneven_all_to_all():
    rank = dist.get_rank()
    sent, received = [([600, 2], [600, 0]), ([0, 0], [2, 0])][rank]
    for row, name in ((256,), "all_to_all"), ((), "all_to_all (exact)"):
        x = own(sum(sent), *row)
        expected, out = (x.new_empty(sum(received), *row) for _ in range(2))
        dist.all_to_all_single(expected, x, received, sent)
        with float8comm.track() as traffic, compress_collectives(None, min_bytes=1024):
            dist.all_to_all_single(out, x, received, sent)
        assert_near(out, expected)
        assert calls_of(traffic) == {name: 1}


@on_ranks(2)
def test_a_coalesced_call_is_decided_tensor_by_tensor():
    tensors = [own(512, 256), own(16), own(256, 256)]
    expected = [all_reduce(api, x) for api, x in zip((dist8, dist, dist8), tensors, strict=True)]
    with float8comm.track() as traffic, everything():
        assert_equal(funcol.all_reduce_coalesced(tensors, "sum", dist.group.WORLD), expected)
        for async_ops in False, True:
            sums = [x.clone() for x in tensors]
            with dist._coalescing_manager(async_ops=async_ops) as manager:
                for x in sums:
                    dist.all_reduce(x)
            manager.wait()
            assert_equal(sums, expected)
    assert calls_of(traffic) == {"all_reduce": 6, "all_reduce (exact)": 3}


@on_ranks(2, gloo_only="on the NCCL route a CPU has no streams, so calls block")
def test_calls_stay_asynchronous():
    x = own(512, 256)
    expected = all_reduce(dist8, x)
    with everything():
        if dist.get_rank() == 1:
            wait_in_store("intercepted calls have returned")
        later = funcol.all_reduce(x, "sum", dist.group.WORLD)
        work = dist.all_reduce(x, async_op=True)
        if dist.get_rank() == 0:
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=1))
            signal_through_store("intercepted calls have returned")
    gc.collect()
    while not work.is_completed():
        time.sleep(0.001)
    assert_equal([work.get_future().wait()[0], x, later.wait()], [expected] * 3)


def _sizes_differ():
    x = own(512 + dist.get_rank(), 256)
    with everything():
        with pytest.raises(ValueError, match="ranks disagree on the size"):
            dist.all_reduce(x, async_op=True).wait()
        with pytest.raises(ValueError, match="ranks disagree on the size"):
            funcol.all_reduce(x, "sum", dist.group.WORLD).wait()
    signal_through_store(f"rank {dist.get_rank()} has its errors")
    wait_in_store(f"rank {1 - dist.get_rank()} has its errors")


def test_an_error_in_the_background_reaches_the_caller():
    assert on_own_ranks(_sizes_differ) == [0, 0]


@on_ranks(2)
def test_nesting_threads_and_leaving():
    x, int4, world = own(512, 256), WireFormat(torch.int4), dist.group.WORLD
    exact, head = all_reduce(dist, x), nn.Linear(2, 2)
    state, kernels = copy.deepcopy(vars(head)), torch._C._dispatch_dump("c10d::allreduce_")
    with pytest.raises(KeyError), everything(exclude=[head]):
        with everything(format=int4, exclude=[head]):
            assert_equal(all_reduce(dist, x), all_reduce(dist8, x, format=int4))
        with everything(format=None):
            assert_equal(all_reduce(dist, x), exact)
            assert not compressed_group_names()
        thread = threading.Thread(target=dist.all_reduce, args=(y := x.clone(),))
        thread.start()
        thread.join()
        assert_equal(y, all_reduce(dist8, x))
        assert compressed_group_names() == {world.group_name}
        with torch.inference_mode():
            assert_equal(all_reduce(dist, x, async_op=True), y)
        raise KeyError
    assert_equal(all_reduce(dist, x), exact)
    assert not compressed_group_names()
    assert torch._C._dispatch_dump("c10d::allreduce_") == kernels
    assert vars(head).keys() == state.keys()
    assert all(value == state[name] for name, value in vars(head).items() if "hook" in name)
    head, y = weakref.ref(head), weakref.ref(y)
    gc.collect()
    assert head() is None and y() is None


def _comes_and_goes():
    def sum_alone():
        for _ in range(500):
            dist.all_reduce(x.add_(1), group=alone)

    x, (alone, _) = torch.zeros(()), dist.new_subgroups(1)
    with everything(format=None), ThreadPoolExecutor() as pool:
        sums = pool.submit(sum_alone)
        while not sums.done():
            with everything():
                pass
    sums.result()
    assert x == 500


def test_an_outer_context_lets_others_come_and_go_while_a_thread_calls():
    assert on_own_ranks(_comes_and_goes, size=1) == [0]


def test_a_removed_kernel_lives_on_for_a_thread_that_has_picked_it():
    def handler(request):
        return None

    c10d_operators.intercept(handler, None)()
    c10d_operators.intercept(lambda request: None, None)()  # PyTorch itself keeps the very last
    handler = weakref.ref(handler)  # only the kernels hold it now
    gc.collect()
    assert handler() is not None


@parameterized.expand(
    [(wrap, format) for wrap in ("fsdp", "ddp") for format in (None, WireFormat())]
)
@on_ranks(2)
def test_our_own_calls_keep_their_format(wrap, format):
    def step(context):
        torch.manual_seed(0)
        model = nn.Linear(256, 256)
        if wrap == "fsdp":
            config = Float8CommConfig(weight_format=WireFormat(), grad_format=format, emulate=True)
            quantize_(model, config)
            fully_shard(model, mesh=init_device_mesh(DEVICE, (2,)))
        else:
            model = DistributedDataParallel(model)
            state = dist8.DDPHookState(config=Float8CommConfig(grad_format=format))
            model.register_comm_hook(state, dist8.ddp_hook)
        with float8comm.track() as traffic, context:
            model(x := own(64, 256, dtype=torch.float32)).square().sum().backward()
            results = [call(dist8, x, format=format) for call in SINGLE]
        return [*results, *(_compat.local_tensor(p.grad) for p in model.parameters())], traffic

    (expected, outside), (found, inside) = step(nullcontext()), step(everything())
    assert_equal(found, expected)
    assert inside.operations == outside.operations


@on_ranks(2)
def test_stock_ddp():
    model = DistributedDataParallel(nn.Linear(512, 512).bfloat16())
    grads, wires = [], []
    for context in nullcontext(), everything():
        model.zero_grad()
        loss = model(own(64, 512)).square().sum()
        with measured() as sent, context:
            loss.backward()
        grads, wires = [*grads, model.module.weight.grad.clone()], [*wires, sent.wire]
    assert_near(*grads)
    assert_same_on_all_ranks(grads[1])
    assert_between(wires[1] / wires[0], 0.5, 0.54)


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_stock_tensor_parallelism(sequence):
    assert_halved_only_inside(parallel_block(sequence))


@on_ranks(2)
def test_an_excluded_module_stays_exact_in_both_directions():
    model = parallel_block(sequence=False)
    (_, grad), sent = block_step(model, everything(exclude=[model.head]))
    assert calls_of(sent.traffic) == WITHOUT_HEAD
    assert calls_of(block_step(model, everything())[1].traffic) == WITH_HEAD
    for use_reentrant in False, True:
        x = randn(2, 256, 256, seed=1, dtype=torch.bfloat16).requires_grad_()
        with float8comm.track() as traffic, everything(exclude=[model.head]):
            out = checkpoint(model, x, use_reentrant=use_reentrant)
            out.backward(torch.ones_like(out).cumsum(-1).sin())
        assert_equal(x.grad + 0, grad)
        # The block's sum is made again, as it was made first, though the head's node asks for it.
        assert calls_of(traffic)["all_reduce"] == 3 and calls_of(traffic)["all_reduce (exact)"] == 1


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_a_recomputed_forward_is_as_disabled_as_the_first(is_forward_off):
    model, grads = parallel_block(sequence=False), []
    for run in model, partial(checkpoint, model, use_reentrant=False):
        with everything():
            with float8comm.disabled() if is_forward_off else nullcontext():
                loss = run(randn(64, 256, seed=1, dtype=torch.bfloat16)).sum()
            with nullcontext() if is_forward_off else float8comm.disabled():
                grads += [torch.autograd.grad(loss, model.head.weight)[0].to_local()]
    assert_equal(*grads)


class Summing(nn.Module):
    def forward(self, x):
        return funcol.all_reduce(x, "sum", dist.group.WORLD) + 0


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_exclude_reaches_code_that_was_compiled_with_no_hooks(has_own_forward):
    model, x = nn.Sequential(Summing(), Summing()), own(512, 256)
    if has_own_forward:
        model[1].forward = calling(model[1].forward)
    torch.compiler.reset()
    whole = torch.compile(calling(model), fullgraph=True, backend="eager")
    broken = torch.compile(lambda x: model(x) + 0, backend="eager")
    whole(x), broken(x)
    with float8comm.track() as traffic, everything(exclude=[model[1]]):
        with pytest.raises(Exception, match="exclude runs between graphs"):
            whole(x)
        broken(x)
    assert calls_of(traffic) == {"all_reduce": 1, "all_reduce (exact)": 1}


@on_ranks(2)
def test_a_module_that_raised_is_no_longer_running():
    head = nn.Linear(2, 2)
    with float8comm.track() as traffic, everything(exclude=[nn.ModuleList([head])]):
        with pytest.raises(RuntimeError):
            head(torch.ones(3))
        all_reduce(dist, own(512, 256))
    assert calls_of(traffic) == {"all_reduce": 1}


def functional_backward(mesh):
    x = own(256, 256).requires_grad_()
    out = getattr(funcol, "all_gather_single", funcol.all_gather_tensor_autograd)(x, 0, mesh)
    return lambda: torch.autograd.grad(out, x, own(512, 256))[0] + 0


def muon(mesh):
    weight = nn.Parameter(distribute_tensor(torch.zeros(128, 256).bfloat16(), mesh, [Shard(0)]))
    weight.grad = DTensor.from_local(own(64, 256), mesh, [Shard(0)])
    optimizer = torch.optim.Muon([weight], ns_steps=1)
    return lambda: optimizer.step() or weight.to_local().detach()


def diloco(mesh):
    change = DTensor.from_local(own(512, 256), mesh, [Partial("avg")])
    return lambda: change.redistribute(placements=[Replicate()]).to_local() + 0


@parameterized.expand(each(functional_backward, muon, diloco))
@on_ranks(2)
def test_traffic_that_pytorch_sends_itself(prepare):
    mesh = init_device_mesh(DEVICE, (2,))
    exact, ours = prepare(mesh), prepare(mesh)
    with measured() as plain:
        expected = exact()
    with measured() as sent, compress_collectives(mesh, min_bytes=1 << 12):
        assert_near(ours(), expected, 0.1)
    assert_between(sent.traffic.bytes_sent / sent.traffic.bytes_uncompressed, 0.5, 0.54)
    assert sent.wire < 0.56 * plain.wire


@on_ranks(4)
def test_one_dimension_of_a_mesh():
    mesh, x = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp")), own(512, 256)
    for given, compressed in (mesh["tp"], 1), (mesh, 2), ([mesh["dp"], mesh.get_group("tp")], 2):
        with float8comm.track() as traffic, compress_collectives(given, min_bytes=0):
            gather(gather(x, 0, mesh["dp"]), 0, mesh["tp"]).wait()
        assert calls_of(traffic)["all_gather"] == compressed


@on_ranks(2, gloo_only="the strict backend's own kernels would be counted")
def test_an_exact_call_costs_few_more_calls():
    def count(call):
        events = []
        call()
        sys.setprofile(lambda frame, event, _: events.append(event))
        call()
        sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    x, head = own(512, 256), nn.Identity()
    cases = [partial(call, dist, y) for call in SINGLE for y in (x[:4], x.view(-1, 8), x.int())]
    cases += [partial(all_reduce, dist, x, op=dist.ReduceOp.MAX)]
    before = [count(case) for case in cases]
    with compress_collectives(None, min_bytes=1 << 16, exclude=[head]):
        assert max(count(case) - n for case, n in zip(cases, before, strict=True)) <= 30
    assert [count(case) for case in cases] == before
    for call in SINGLE:
        head.forward = partial(count, partial(call, dist, x))
        plain = head()
        with everything(exclude=[head]):
            assert head() - plain <= 30


@on_ranks(2)
def test_a_call_that_nccl_might_hold_back_stays_exact():
    x, out = own(512, 256), own(512, 256)
    with everything(), dist._coalescing_manager():
        dist.all_to_all_single(out, x)
    assert_equal(out, all_to_all_single(dist, x))


@on_ranks(2)
def test_debugging_finds_ranks_that_would_decide_differently():
    with (
        mock.patch.dict(os.environ, FLOAT8COMM_DEBUG="1"),
        pytest.raises(ValueError, match="min_bytes"),
        compress_collectives(None, min_bytes=dist.get_rank()),
    ):
        pass


@on_ranks(2)
def test_bad_arguments():
    for error, match, group, options in [
        (TypeError, "ProcessGroup, a DeviceMesh", "tp", {}),
        (ValueError, "empty list", [], {}),
        (TypeError, "not a WireFormat", None, {"format": torch.float8_e5m2}),
        (ValueError, "PerBlock", None, {"format": WireFormat(None, PerBlock([8, 8]))}),
        (TypeError, "must be an integer", None, {"min_bytes": 1e6}),
        (ValueError, "negative", None, {"min_bytes": -1}),
        (TypeError, "list of modules", None, {"exclude": nn.Identity()}),
        (TypeError, "must hold modules", None, {"exclude": ["lm_head"]}),
    ]:
        with pytest.raises(error, match=match):
            compress_collectives(group, **options)
    with everything(), pytest.raises(ValueError, match="add up to"):
        dist.all_to_all_single(own(4, 256), own(4, 256), [2, 2], [2, 3])

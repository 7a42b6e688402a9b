import copy
import gc
import math
import os
import sys
import threading
import time
import warnings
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
import torch.distributed.checkpoint as dcp
from parameterized import parameterized
from ranks import (
    BACKEND,
    DEVICE,
    assert_same_on_all_ranks,
    measured,
    on_own_ranks,
    on_ranks,
    signal_through_store,
    slow_on_strict,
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
from support import PER_ROW, assert_between, assert_equal, assert_near, each, gather, randn
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import float8comm
import float8comm.distributed as dist8
from float8comm import Float8CommConfig, PerBlock, PerRow, WireFormat, _compat, quantize_
from float8comm.distributed import compress_collectives
from float8comm.distributed.interception import ordering, rules
from float8comm.distributed.interception.engine import compressed_group_names

pytestmark = pytest.mark.route(part="collectives")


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
        *(partial(call, dist, x.view(-1, 8)) for call in SINGLE[:3]),
        partial(all_to_all_single, dist, x[:200].view(-1, 8)),  # whose runs are small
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
    sent, received = [([600, 2], [600, 0]), ([0, 0], [2, 0])][dist.get_rank()]
    x = own(sum(sent), 256)
    expected, out = (x.new_empty(sum(received), 256) for _ in range(2))
    dist.all_to_all_single(expected, x, received, sent)
    with float8comm.track() as traffic, compress_collectives(None, min_bytes=1024):
        dist.all_to_all_single(out, x, received, sent)
    assert_near(out, expected)
    assert calls_of(traffic) == {"all_to_all": 1}


@parameterized.expand(
    [((), WireFormat()), ((4, 32), WireFormat()), ((8,), WireFormat(torch.int8, rotate=True))]
)
@on_ranks(3)
def test_each_flat_or_narrow_run_is_compressed_if_it_is_large(row, format):
    # Rank 2 has only small or empty runs, and rank 0 has both kinds.
    rank, large = dist.get_rank(), (1 << 17) // math.prod(row)
    rows = torch.tensor([[5, large, 3], [large + 1, 0, 0], [7, 0, 0]])
    sent, received = rows[rank].tolist(), rows[:, rank].tolist()
    x = own(sum(sent), *row)
    expected, out = (x.new_empty(sum(received), *row) for _ in range(2))
    dist.all_to_all_single(expected, x, received, sent)
    with measured() as traffic, compress_collectives(None, format=format, min_bytes=1 << 16):
        dist.all_to_all_single(out, x, received, sent)
    for found, exact in zip(out.split(received), expected.split(received), strict=True):
        assert_near(found, exact)
        assert torch.equal(found, exact) == (len(found) < large)
    if rank < 2:
        assert_between(traffic.wire / x.nbytes, 0.5, 0.54)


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


@on_ranks(2, gloo_only="NCCL takes one tensor for each rank")
def test_a_list_that_is_one_collective_stays_exact():
    def results():
        group, terms = dist.group.WORLD, [own(256, 256), own(256, 256) * 3]
        gathered = [[torch.empty_like(x) for x in terms * 2] for _ in terms]
        group.allgather(gathered, terms).wait()
        group.allreduce(terms).wait()
        return gathered, terms

    with float8comm.track() as traffic, everything():
        found = results()
    assert_equal(found, results())
    assert set(calls_of(traffic)) == {"all_gather (exact)", "all_reduce (exact)"}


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
    with everything(format=None):  # the first entry changes the dispatch table, and no other may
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


def _steps_beside_saves(steps, path):
    def save():
        while not is_done.is_set():
            dcp.save({"x": x}, checkpoint_id=path, process_group=alone)
            saves.append(None)

    x, (alone, _) = torch.zeros(()), dist.new_subgroups(1)
    is_done, saves, kernels = threading.Event(), [], set()
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(save)
        for step in range(steps):
            with everything():
                dist.all_reduce(x)
            if step % 100 == 0:
                kernels.add(torch._C._dispatch_dump("c10d::allgather_"))
                time.sleep(0.002)
        is_done.set()
    saving.result()
    assert len(saves) > 1 and len(kernels) == 1 and "BackendSelect" in kernels.pop()


@slow_on_strict
def test_contexts_come_and_go_while_a_thread_saves(tmp_path):
    assert on_own_ranks(_steps_beside_saves, 10_000, tmp_path, size=1) == [0]


@on_ranks(2)
def test_one_object_can_be_entered_twice():
    x, context, off = own(512, 256), everything(), float8comm.disabled()
    with float8comm.track() as traffic:
        for _ in range(2):
            with context:
                with context, off:
                    with off:
                        all_reduce(dist, x)
                    all_reduce(dist, x)
                all_reduce(dist, x)
        all_reduce(dist, x)
    assert calls_of(traffic) == {"all_reduce (exact)": 4, "all_reduce": 2}


@parameterized.expand(each(partial(torch.device, DEVICE), partial(FlopCounterMode, display=False)))
@on_ranks(2)
def test_a_mode_does_not_hide_our_own_calls(mode):
    x = own(512, 256)
    expected = [call(dist, x) for call in SINGLE]
    with everything(), mode():
        found = [call(dist8, x, format=None) for call in SINGLE]
    assert_equal(found, expected)


@on_ranks(2)
def test_a_groups_own_work_can_be_polled():
    x = own(512, 256)
    expected = all_reduce(dist8, x)
    with everything():
        work = dist.group.WORLD.allreduce([x])
        dist.all_reduce(torch.zeros(1, dtype=torch.int64))
    deadline = time.monotonic() + 30
    while not work.is_completed():
        assert time.monotonic() < deadline
    assert_equal(x, expected)


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_exact_and_compressed_calls_on_one_tensor_stay_in_order(is_exact_first):
    if BACKEND == "strict" or (is_exact_first and BACKEND != "nccl"):
        pytest.skip("only NCCL orders its own calls, and on its route a CPU's calls block")
    x, ops = own(2048, 1024), [dist.ReduceOp.SUM, dist.ReduceOp.MAX]
    ops = ops[::-1] if is_exact_first else ops
    with everything():
        expected = all_reduce(dist, all_reduce(dist, x, op=ops[0]), op=ops[1])
        time.sleep(0.05 * dist.get_rank())
        works = [dist.all_reduce(x, op, async_op=True) for op in ops]
    for work in works:
        work.wait()
    assert_equal(x, expected)


@on_ranks(2)
def test_an_exact_work_is_neither_kept_nor_waited_for_again():
    x, shard = own(512, 256), own(256, 256)
    with everything():
        call = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        call(shard, x, dist.ReduceOp.MAX, async_op=True).wait()
        assert_near(all_gather_single(dist, shard.fill_(1)), torch.ones_like(x))
    assert not ordering.unfinished


def _differing(options, async_op):
    x = own(512, 256)
    with compress_collectives(None, **[{"min_bytes": 0}, options][dist.get_rank()]):
        if dist.get_rank():
            with pytest.raises((RuntimeError, ValueError)):  # at the latest when its peer has left
                all_reduce(dist, x, async_op=async_op)
        else:
            with pytest.raises(ValueError, match="ranks disagree on how to compress"):
                all_reduce(dist, x, async_op=async_op)


@parameterized.expand(
    [({}, False), ({"format": None}, True), ({"min_bytes": 0, "format": PER_ROW}, False)]
)
def test_ranks_with_other_arguments_get_an_error(options, async_op):
    assert on_own_ranks(_differing, options, async_op, survivors=1) == [0]


@on_ranks(2)
def test_what_is_saved_stays_exact():
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(256, 256), mesh=init_device_mesh(DEVICE, (2,)))
    optimizer = torch.optim.Adam(model.parameters())
    model(own(4, 256, dtype=torch.float32)).square().sum().backward()
    optimizer.step()

    def saved():
        whole = StateDictOptions(full_state_dict=True)
        moments = get_optimizer_state_dict(model, optimizer, options=whole)["state"]
        return [model.weight.full_tensor(), get_model_state_dict(model, options=whole), moments]

    expected = saved()
    with float8comm.track() as traffic, everything():
        assert_equal(saved(), expected)
    assert list(traffic.operations) == ["all_gather (exact)"]


@on_ranks(2)
def test_the_sums_of_a_parallel_loss_stay_exact():
    logits = distribute_tensor(randn(512, 256, seed=0), init_device_mesh(DEVICE, (2,)), [Shard(1)])

    def losses():
        with loss_parallel():
            targets = torch.arange(512) % 256
            return nn.functional.cross_entropy(logits, targets, reduction="none").to_local() + 0

    expected = losses()
    with everything():
        assert_equal(losses(), expected)


@on_ranks(2)
def test_a_cuda_graph_of_inductors_that_holds_the_collective_is_refused():
    from torch._inductor import cudagraph_trees

    warm_up = compile("dist.all_reduce(x)", cudagraph_trees.__file__, "exec")
    with everything(), pytest.raises(RuntimeError, match="reduce-overhead"):
        exec(warm_up, {"dist": dist, "x": own(512, 256)})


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


def with_hook(hook):
    def wrap(model):
        (model := DistributedDataParallel(model)).register_comm_hook(None, hook)
        return model

    return wrap


def averaging_hook(_, bucket):
    work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


DDPS = [DistributedDataParallel, with_hook(allreduce_hook), with_hook(averaging_hook)]


@parameterized.expand(
    each(
        *range(len(DDPS)),
        "fsdp",
    )
)
@on_ranks(2)
def test_stock_data_parallelism_stays_exact_and_says_so_once(kind):
    def gradients(context):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256))
        if kind == "fsdp":
            fully_shard(model, mesh=init_device_mesh(DEVICE, (2,)))
        else:
            model = DDPS[kind](model)
        with context:
            for _ in range(2):
                model(own(64, 256, dtype=torch.float32)).sin().sum().backward()
        return [_compat.local_tensor(p.grad) for p in model.parameters()]

    rules._warn_of_data_parallelism.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_equal(gradients(everything()), gradients(nullcontext()))
    assert sum("call quantize_" in str(warning.message) for warning in caught) == 1


@parameterized.expand(each(*range(len(DDPS))))
@on_ranks(2)
def test_ddp_joins_with_uneven_inputs(kind):
    model = DDPS[kind](nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with model.join():
        for _ in range(1 + 2 * dist.get_rank()):
            with everything():
                model(own(8, 256, dtype=torch.float32)).sum().backward()
            optimizer.step()
    assert_same_on_all_ranks(model.module.weight)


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
@slow_on_strict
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


def _counts_exact_calls():
    def count(call):
        events = []
        call()
        sys.setprofile(lambda frame, event, _: events.append(event))
        call()
        sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    x, head = own(512, 256), nn.Identity()
    narrow = x[:200].view(-1, 8)
    cases = [partial(call, dist, y) for call in SINGLE for y in (x[:4], narrow, x.int())]
    cases += [partial(all_reduce, dist, x, op=dist.ReduceOp.MAX)]
    before = [count(case) for case in cases]
    with compress_collectives(None, min_bytes=1 << 16, exclude=[head]):
        assert max(count(case) - n for case, n in zip(cases, before, strict=True)) <= 30
    assert max(count(case) - n for case, n in zip(cases, before, strict=True)) <= 6
    for call in SINGLE:
        head.forward = partial(count, partial(call, dist, x))
        plain = head()
        with everything(exclude=[head]):
            assert head() - plain <= 30


def test_an_exact_call_costs_few_more_calls():
    assert on_own_ranks(_counts_exact_calls) == [0, 0]


@on_ranks(2)
def test_a_call_that_nccl_might_hold_back_stays_exact():
    x, out = own(512, 256), own(512, 256)
    with everything(), dist._coalescing_manager():
        dist.all_to_all_single(out, x)
    assert_equal(out, all_to_all_single(dist, x))


@on_ranks(2)
def test_calls_stay_exact_for_as_long_as_the_backend_coalesces():
    x, group = own(512, 256), dist.group.WORLD
    exact, rounded = all_reduce(dist, x), all_reduce(dist8, x)
    with everything():
        if group._get_backend(x.device).supports_coalescing:
            with dist._coalescing_manager(device=x.device):
                dist.all_reduce(held_back := x.clone())
            assert_equal(held_back, exact)
        else:
            with pytest.raises(RuntimeError, match="Coalescing"):
                group._start_coalescing(x.device)
        assert_equal(all_reduce(dist, x), rounded)


@on_ranks(2, gloo_only="the strict backend has checks of its own")
def test_a_malformed_call_gets_pytorchs_own_error():
    x = own(512, 256)
    for name, out in [
        ("all_gather", [torch.empty_like(x)] * 3),
        ("all_gather", [torch.empty_like(x), x.float()]),
        ("reduce_scatter_tensor", own(100, 256)),
    ]:
        with pytest.raises((RuntimeError, ValueError)) as stock:
            getattr(dist, name)(out, x)
        with everything(), pytest.raises(stock.type) as intercepted:
            getattr(dist, name)(out, x)
        assert str(intercepted.value)[-40:] == str(stock.value)[-40:]  # some begin with the time
        with pytest.raises(ValueError, match=r"has 3 tensors|one dtype|has shape"):
            getattr(dist8, name)(out, x)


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

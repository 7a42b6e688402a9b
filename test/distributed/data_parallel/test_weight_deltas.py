import copy
import gc
import random
import threading
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import wiretap
from llama import Llama
from parameterized import parameterized
from ranks import DEVICE, ON_GLOO, measured, on_ranks, shared_directory, slow_on_strict, topology
from support import assert_between, assert_equal, each, expand, randn
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from training import BF16, assert_same_gradients, shard, step, tokens, twins

from float8comm import (
    CommState,
    DelayedScaling,
    Float8CommConfig,
    dequantize_,
    disabled,
    hardware,
    quantize_,
    track,
)
from float8comm.codec import deltas
from float8comm.codec.delta_reference import INTEGERS
from float8comm.distributed.algorithms.gather import NodeCopy
from float8comm.distributed.data_parallel import fsdp, weight_deltas

pytestmark = pytest.mark.route(part="state")


class Small(nn.Module):
    """Its shards are uneven, and its root has parameters too."""

    def __init__(self, width=101, depth=2):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x * self.scale).tanh()
        return x


def with_copies(*sizes):
    """As ``on_ranks``, but the GPUs of one node keep copies too."""
    asking = topology(None, compress_intra_node=DEVICE != "cpu")
    return lambda body: on_ranks(*sizes)(asking(body))


def pair(make=Small, **options):
    """Stock FSDP2, and the same model under "lossless"."""
    return [shard(model, **{"mp_policy": BF16} | options) for model in twins(make(), "lossless")]


def loss_of(model, seed=0):
    return model(randn(4, 101, seed=100 * seed + dist.get_rank())).float().square().sum()


def shards(model):
    """Aliases of the masters, which no version counter follows."""
    groups = fsdp.groups_under(model)
    return [p.data.to_local() for group in groups for p in group.sharded_parameters]


def write(model, values):
    """FSDP2 orders its gathers after the current stream only at the root's forward."""
    wait_for_device = torch.get_device_module(DEVICE).synchronize
    wait_for_device()
    torch._foreach_copy_(shards(model), values)
    wait_for_device()


def nudge(model, seed, size=1e-3):
    for own in shards(model):
        own += size * randn(*own.shape, seed=seed + dist.get_rank()).to(own)


@contextmanager
def other_weights(model, seed=1, size=0.1):
    """May come between a forward and its backward."""
    before = [own.clone() for own in shards(model)]
    noise = (randn(*own.shape, seed=seed + dist.get_rank()).to(own) for own in before)
    write(model, [own + size * change for own, change in zip(before, noise, strict=True)])
    yield
    write(model, before)


def assert_same_bits(ours, plain):
    for found, expected in zip(ours, plain, strict=True):
        assert torch.equal(*(x.detach().view(INTEGERS[x.itemsize]) for x in (found, expected)))


def assert_same_results(program, models):
    """Of a function that takes a model and yields tensors; and the same parameters after it."""
    plain, ours = ([x.detach().clone() for x in program(model)] + shards(model) for model in models)
    assert_same_bits(ours, plain)


def gradients(model):
    groups = fsdp.groups_under(model)
    return [p.grad.to_local() for g in groups for p in g.sharded_parameters if p.grad is not None]


def training(steps, first=0):
    def program(model):
        optimizer = torch.optim.Adam(model.parameters(), 3e-4)
        for number in range(first, first + steps):
            (loss := loss_of(model, number)).backward()
            optimizer.step(), optimizer.zero_grad()
            yield loss

    return program


def copies(model):
    return [group.all_gather.copy for group in fsdp.groups_under(model)]


@contextmanager
def exchanges():
    """Counts the exchanges of sizes."""
    with mock.patch.object(NodeCopy, "propose", autospec=True, side_effect=NodeCopy.propose) as spy:
        yield spy


def gathered_by(call):
    with track() as traffic:
        call()
    row = traffic.operations["fsdp all_gather"]
    return row.bytes_sent / row.bytes_uncompressed


@expand(each(4), slow=each(200))
@with_copies(2, 3)
def test_adam_ends_with_stock_bits(steps):
    assert_same_results(training(steps), pair())


@expand(
    [(3, [0, 0, 1, 1]), (3, [0, 1, 0, 0])],
    slow=[(200, [0, 0, 1, 1]), (20, [0, 1, 1, 0]), (20, [0, 1, 2, 0])],
)
@pytest.mark.streams
@with_copies(4)
def test_on_nodes(steps, nodes):
    models = pair()
    with topology(nodes):
        assert_same_results(training(steps), models)
        with exchanges() as spy, mock.patch.object(deltas, "apply_", wraps=deltas.apply_) as apply:
            assert_same_results(training(1), models)
        # No checksum has failed. The root's few weights are ones, which so few steps leave be.
        assert spy.call_count == 3 and apply.call_count >= 2
        losses = [loss_of(model) for model in models]
    for loss in losses:
        loss.backward()  # on other nodes
    assert_same_results(gradients, models)


@on_ranks(4)
def test_every_message_is_a_multiple_of_16_bytes():
    """NCCL would copy any other byte by byte. These shards are not."""
    if ON_GLOO:
        pytest.skip("gloo sends headers too, and alignment costs it nothing")
    _, model = pair()
    with topology([0, 0, 1, 1]), torch.no_grad():
        loss_of(model), nudge(model, 0)
        with wiretap.recording() as calls:
            loss_of(model)
    sizes = [call.form.nbytes / call.group.size() for call in calls]
    # Each of two layers sends its sizes and its weights, on the rails and then inside the node.
    assert [size % 16 for size in sizes] == [0] * 8, sizes


@expand(each(3), slow=each(200))
@slow_on_strict
@with_copies(4)
def test_replicas_and_resharding_to_fewer_ranks(steps):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    for options in {"mesh": mesh}, {"reshard_after_forward": 2}:
        assert_same_results(training(steps), pair(**options))


@expand(each(2), slow=each(100))
@slow_on_strict
@with_copies(2)
def test_a_resumed_run_equals_an_unbroken_stock_one(steps):
    (plain, ours), (_, resumed) = (pair(lambda: Llama(64, 1)) for _ in range(2))
    optimizers = {
        model: torch.optim.Adam(model.parameters(), 3e-4) for model in (plain, ours, resumed)
    }

    def train(model, numbers):
        for number in numbers:
            step(model, optimizers[model], tokens(2 * number + dist.get_rank()))

    train(plain, range(2 * steps)), train(ours, range(steps)), train(resumed, [0])
    with shared_directory() as path:
        dcp.save(dict(enumerate(get_state_dict(ours, optimizers[ours]))), checkpoint_id=path)
        dcp.load(
            state := dict(enumerate(get_state_dict(resumed, optimizers[resumed]))),
            checkpoint_id=path,
        )
    set_state_dict(
        resumed, optimizers[resumed], model_state_dict=state[0], optim_state_dict=state[1]
    )
    train(resumed, range(steps, 2 * steps))
    assert_same_bits(shards(resumed), shards(plain))


def random_program(seed, length):
    def program(model):
        choose, optimizer = random.Random(seed), torch.optim.Adam(model.parameters(), 1e-3)
        parameters, saved = list(model.parameters()), copy.deepcopy(model.state_dict())
        loss_of(model).backward()  # FSDP2 takes its dtypes from what trains at first
        for number in range(length):
            action = choose.choice(
                ["step", "step", "load", "write", "freeze", "look", "swap", "free"]
            )
            with disabled() if choose.random() < 0.25 and model.is_ours else nullcontext():
                if action in ("step", "swap"):
                    yield (loss := loss_of(model, number))
                    if action == "swap":  # as for a reference model that shares the policy's memory
                        with other_weights(model, number, 1e-3), torch.no_grad():
                            yield loss_of(model, number)
                    loss.backward()
                    yield from gradients(model)
                    optimizer.step(), optimizer.zero_grad()
                elif action == "load":
                    model.reshard()
                    model.load_state_dict(saved)
                elif action == "write":
                    nudge(model, number, choose.choice([1e-5, 1e-2, 1]))
                elif action == "freeze":
                    model.reshard()
                    chosen = choose.choice(parameters[:-1])
                    chosen.requires_grad_(not chosen.requires_grad)
                elif action == "look":
                    with choose.choice([torch.no_grad, torch.enable_grad])():
                        yield loss_of(model, number)
                elif model.is_ours:
                    CommState(model).resync()

    return program


@expand([(1, 25)], slow=[(seed, 60) for seed in range(2, 22)])
@with_copies(2)
def test_random_programs_give_stock_bits(seed, length):
    models = pair(reshard_after_forward=[None, True, False][seed % 3])
    models[0].is_ours, models[1].is_ours = False, True
    assert_same_results(random_program(seed, length), models)


@with_copies(2)
def test_writes_that_no_module_is_told_of():
    def program(model):
        yield loss_of(model)
        model.reshard()
        dcp.save(model.state_dict(), checkpoint_id=path)
        torch._foreach_lerp_(shards(model), [2 * own for own in shards(model)], 0.5)
        yield loss_of(model)
        model.reshard()
        dcp.load(model.state_dict(), checkpoint_id=path)
        yield loss_of(model)

    with shared_directory() as path:
        assert_same_results(program, [model.requires_grad_(False) for model in pair()])


@with_copies(2)
def test_every_bit_arrives():
    for dtype in torch.float32, torch.bfloat16, torch.float16, torch.float64:

        def program(model):
            for oddity in 0.5, torch.nan, torch.inf, -0.0, 0.0, -torch.inf, 0.5:
                shards(model)[0][0, :3] = oddity
                model.unshard()
                yield model.weight
                model.reshard()

        assert_same_results(
            program, map(fully_shard, twins(nn.Linear(99, 7).to(dtype), "lossless"))
        )


@with_copies(2)
def test_a_group_of_several_dtypes():
    def make():
        model = Small()
        for layer in model.layers:
            codes = torch.arange(14 * 1001).view(14, -1).to(torch.uint8)
            layer.codes = nn.Parameter(
                codes[:, : 1000 + (layer is model.layers[0])].contiguous(), False
            )
            layer.table = nn.Parameter(torch.ones(14, 1000, dtype=torch.bfloat16), False)
        return model

    if torch.__version__ < "2.13":
        pytest.skip("FSDP2 takes several dtypes since PyTorch 2.13")
    models = [shard(model) for model in twins(make(), "lossless")]
    assert_same_results(training(3), models)
    assert [copy.dtype for copy in copies(models[1])][1:] == [torch.float8_e4m3fn, torch.float32]


@parameterized.expand([(6e-5, 0.19), (4e-6, 0.055), (2e-7, 0.012), (0, 0.003), (1, 1.01)])
@with_copies(2)
def test_bytes_of_a_forward_and_its_backward(change, share):
    def make():
        nn.init.normal_((layer := nn.Linear(1024, 1024, bias=False)).weight, std=0.02)
        return layer

    plain, ours = twins(make(), "lossless")
    fully_shard(ours, mp_policy=BF16, reshard_after_forward=True).set_requires_gradient_sync(False)
    ours(x := torch.ones(1, 1024)).sum().backward()
    nudge(ours, 1, change)
    with measured() as sent:
        loss = ours(x).sum()
    assert_between(sent.wire / plain.weight.numel(), 0.5 * share * bool(change), share)
    with measured() as sent:
        loss.backward()
    assert sent.traffic.bytes_sent == 0 and sent.wire < 400  # which the barriers take


@with_copies(4)
def test_what_leaves_a_node_and_what_a_rank_keeps():
    with topology(nodes := [0, 0, 1, 1]):
        quantize_(model := nn.Linear(512, 512, bias=False), "lossless")
        fully_shard(model, mp_policy=BF16, reshard_after_forward=True)
        model.set_requires_gradient_sync(False)
        leaving, whole = [], 2 * 512 * 512
        for change in 0, 6e-5, 0:
            nudge(model, 0, change)
            with wiretap.recording() as calls:
                model(torch.ones(512)).sum().backward()
            leaving.append(wiretap.bytes_leaving_node(calls, nodes) / whole)
    assert_between(leaving[0], 0.5, 0.505)
    assert_between(leaving[1], 0.06, 0.095)
    assert leaving[2] < 0.002
    assert [copy.rows.nbytes for copy in copies(model)] == [whole // 2]


@expand(each([0, 1, 0, 0]), slow=each([0, 1, 2, 3], [0, 0, 1, 1]))
@slow_on_strict
@with_copies(4)
def test_copies_that_have_come_apart_are_gathered_whole(nodes):
    with topology(nodes):
        models = pair()
        assert_same_results(training(1), models)
        for rank in range(4):
            if dist.get_rank() == rank:
                copies(models[1])[1].rows[-1 - (rank == 1), 5] ^= 1
            assert_same_results(training(1), models)
        if dist.get_rank() == 1:
            CommState(models[1]).resync()
        assert_same_results(training(1), models)


@with_copies(2)
def test_an_error_on_one_rank_leaves_no_trace():
    options = {"mp_policy": BF16, "reshard_after_forward": True}
    models = [fully_shard(model, **options) for model in twins(Small(), "lossless")]
    assert_same_results(training(1), models)
    if dist.get_rank() == 1:
        failing = mock.patch.object(deltas, "apply_", side_effect=MemoryError)
        with failing, pytest.raises(MemoryError):
            models[1].unshard()
    else:
        loss_of(models[1])
    models[1].reshard()
    assert_same_results(training(2), models)


@with_copies(2)
def test_resync_frees_the_copies():
    _, model = pair(reshard_after_forward=True)
    loss = loss_of(model)
    assert gathered_by(lambda: loss_of(model)) < 0.01
    CommState(model).resync()
    assert copies(model) == [None] * 3
    assert gathered_by(loss.backward) > 0.99
    handle = model.layers[0].unshard(async_op=True)
    CommState(model).resync()
    assert copies(model) == [None] * 3
    handle.wait()
    loss_of(model).backward()


@contextmanager
def on_gpus_of(nbytes):
    """Takes the ranks for GPUs of this size. Gives a function that returns what has been said."""
    if ON_GLOO:
        pytest.skip("gloo takes all its links for slow")
    gc.collect()  # earlier tests' copies
    with (
        mock.patch.object(weight_deltas, "is_gpu", return_value=True),
        mock.patch.object(weight_deltas, "memory_of", return_value=nbytes),
        mock.patch.object(weight_deltas.logger, "info") as log,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")

        def said():
            lines = [call.args[0] % call.args[1:] for call in log.call_args_list]
            lines += [str(warning.message) for warning in caught]
            log.reset_mock(), caught.clear()
            return [line.split(",")[0] for line in lines if "weight deltas" in line]

        yield said


def kept(model):
    return [copy is not None for copy in copies(model)]


NOTHING_SAVED = "weight deltas have nothing to compress in this model's blocks"


@on_ranks(2)
def test_gpus_keep_a_copy_only_across_nodes_or_when_asked():
    with on_gpus_of(1 << 30) as said:
        models = pair()
        for nodes, asks, keeps in (
            ([0, 0], False, False),
            ([0, 0], True, True),
            ([0, 1], False, True),
            ([0, 0], False, False),
        ):
            with topology(nodes, compress_intra_node=asks):
                assert_same_results(training(2), models)
                assert kept(models[1]) == [keeps] * 3
                assert said() == (
                    [] if keeps else ["3 of 3 blocks are gathered whole", NOTHING_SAVED]
                )
                with wiretap.recording() as calls, torch.no_grad():
                    share = gathered_by(lambda: loss_of(models[1]))
                models[1].reshard()
                assert share < 0.6 if keeps else (share, len(calls)) == (1, 3)
        with topology([0, 0]):
            loss_of(shard(twins(Small(), "4bit")[1]))
            assert said() == ["3 of 3 blocks are gathered whole"]  # it still saves on gradients


@pytest.mark.gpu
@on_ranks(2, backend="nccl")
def test_gpus_that_share_a_host_keep_no_copy():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with pytest.warns(UserWarning, match="inside one node"):
        assert_same_results(training(1), models := pair())
    assert not any(kept(models[1]))


@on_ranks(4)
def test_copies_take_at_most_a_quarter_of_the_smallest_gpu():
    layer = 2 * 2 * 26 * 102  # a rank's share, in bytes: two padded shards of bf16
    smallest = 4 * (2 * layer + 1000)
    with topology([0, 0, 1, 1]), on_gpus_of(smallest if dist.get_rank() == 2 else 1 << 30) as said:
        models = pair(lambda: Small(depth=3))
        assert_same_results(training(2), models)
        assert kept(models[1]) == [True, True, True, False]
        assert sum(copy.rows.nbytes for copy in copies(models[1])[:3]) <= smallest / 4
        assert said() == ["1 of 4 blocks are gathered whole"]
        if dist.get_rank() == 1:
            CommState(models[1]).resync()
        with mock.patch.object(weight_deltas, "agree_via_store", side_effect=AssertionError):
            assert_same_results(training(1), models)

        def another_model():
            quantize_(model := nn.Linear(101, 101), "lossless")
            loss_of(fully_shard(model, mp_policy=BF16))
            return kept(model), said()

        assert another_model() == ([False], ["1 of 1 blocks are gathered whole", NOTHING_SAVED])
        dequantize_(models[1])
        assert another_model() == ([True], [])


def prefetching(model):
    for block, following in zip([model, *model.layers], range(len(model.layers)), strict=False):
        block.set_modules_to_forward_prefetch(list(model.layers[following : following + 2]))


def checkpointed(kind, is_outside):
    def arrange(model):
        for index, layer in enumerate(model.layers):
            wrapped = model.layers[index] = checkpoint_wrapper(layer, kind)
            fully_shard(layer if is_outside else wrapped, mp_policy=BF16)
        fully_shard(model, mp_policy=BF16)

    return arrange


ARRANGEMENTS = {
    "default": lambda model: shard(model, mp_policy=BF16),
    "explicit prefetch": lambda model: prefetching(shard(model, mp_policy=BF16)),
    "asynchronous": lambda model: shard(model, mp_policy=BF16)._set_unshard_async_op(True),
    "offloaded": lambda m: shard(
        m, mp_policy=BF16, offload_policy=CPUOffloadPolicy(DEVICE != "cpu")
    ),
    "checkpointed inside": checkpointed(CheckpointImpl.NO_REENTRANT, False),
    "checkpointed outside": checkpointed(CheckpointImpl.NO_REENTRANT, True),
    "reentrant inside": checkpointed(CheckpointImpl.REENTRANT, False),
    "reentrant outside": checkpointed(CheckpointImpl.REENTRANT, True),
}


QUICK = "default", "explicit prefetch", "checkpointed outside", "reentrant outside"


@expand(each(*QUICK), slow=each(*(name for name in ARRANGEMENTS if name not in QUICK)))
@with_copies(2)
def test_backward_exchanges_nothing_unless_a_later_forward_changed_the_copy(name):
    models, counts = twins(Small(depth=3), "lossless"), []
    for model in models:
        ARRANGEMENTS[name](model)
    assert_same_results(training(2), models)

    def program(model):
        for later in "nothing", "the same weights", "other weights", "other weights, disabled":
            nudge(model, 0)
            with exchanges() as in_forward:
                loss = loss_of(model)
            with (
                other_weights(model, size=0.1 * ("other" in later)),
                torch.no_grad(),
                disabled() if "disabled" in later else nullcontext(),
            ):
                later == "nothing" or loss_of(model, 1)
            with exchanges() as in_backward:
                loss.backward()
            counts.append((in_forward.call_count, in_backward.call_count))
            yield from gradients(model)

    assert_same_results(program, models)
    assert counts[4:] == [(4, 0), (4, 0), (4, 3), (4, 3)]  # the root keeps its weights


@with_copies(2)
def test_a_backward_sees_its_own_weights_whatever_came_between():
    def program(model):
        def look():
            if DEVICE != "cpu":  # a new thread starts on the first GPU
                torch.cuda.set_device(shards(model)[0].device)
            with torch.no_grad():
                loss_of(model, 1)

        def on_a_thread():
            (thread := threading.Thread(target=look)).start()
            thread.join()

        for between in on_a_thread, lambda: loss_of(model, 1), lambda: loss_of(model, 1).backward():
            (loss := loss_of(model)).backward(retain_graph=True)
            with other_weights(model):
                between()
            loss.backward()
            yield from gradients(model)

    assert_same_results(program, pair(reshard_after_forward=True))


@with_copies(2)
def test_a_forward_during_or_after_a_backward_sees_the_masters():
    def program(model):
        with torch.no_grad():
            loss_of(model)
        nudge(model, 0, 0.1)
        seen, x = [], torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: seen.append(loss_of(model).detach()))
        x.backward()
        yield from seen

    def after_a_forward_with_no_backward(model, backward=torch.Tensor.backward):
        seen, x = [], torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: seen.append(loss_of(model).detach()))
        loss_of(model)
        with other_weights(model):
            backward(x)
        yield from seen

    def in_another_models_checkpoint(model):
        def backward(x):
            checkpoint(x.mul, torch.ones(1, requires_grad=True), use_reentrant=True).backward()

        yield from after_a_forward_with_no_backward(model, backward)

    def in_a_checkpoint_of_its_own(model):
        with mock.patch.object(
            model, "forward", partial(checkpoint, model.layers, use_reentrant=False)
        ):
            yield from after_a_forward_with_no_backward(model)

    def with_a_leftover_prefetch(model):
        model.set_is_last_backward(False)
        model.scale.requires_grad_(False), model.layers[0].requires_grad_(False)
        loss = loss_of(model)
        with other_weights(model), torch.no_grad():
            loss_of(model)
        loss.backward()
        yield loss_of(model)

    in_hooks = program, after_a_forward_with_no_backward, in_a_checkpoint_of_its_own
    for run in *in_hooks, in_another_models_checkpoint, with_a_leftover_prefetch:
        assert_same_results(run, pair(reshard_after_forward=True))


@with_copies(2)
def test_ranks_whose_graphs_differ_decide_alike():
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: x.clone())

    def forward(model, x):
        def segment(x):
            return model.layers(Same.apply(x) if dist.get_rank() else x)

        return checkpoint(segment, x * model.scale, use_reentrant=True)

    with mock.patch.object(Small, "forward", forward), exchanges() as spy:
        assert_same_results(training(3), pair())
    assert spy.call_count == 3 * 3

    def with_gradients_on_one_rank(model):
        loss = loss_of(model)
        with torch.set_grad_enabled(dist.get_rank() == 0):
            loss_of(model)
        loss.backward()
        yield from gradients(model)
        yield from training(2)(model)

    assert_same_results(with_gradients_on_one_rank, pair())


@pytest.mark.slow
@with_copies(2)
def test_a_dropped_graph_costs_exchanges_only_for_a_while():
    _, model = pair()
    loss_of(model)
    counts = []
    for seed in range(35):
        nudge(model, seed, 0.01)
        with exchanges() as spy:
            loss_of(model).backward()
        counts.append(spy.call_count)
    assert counts[-3:] == [5, 3, 3]


@with_copies(2)
def test_a_prefetch_waits_for_sizes_only_once_the_current_block_is_launched():
    if ON_GLOO:
        pytest.skip("on gloo every gather blocks the host, as stock's does")
    _, model = pair(lambda: Small(depth=3))
    prefetching(model)
    loss_of(model).backward()
    events, known = [], copies(model)
    for number, layer in enumerate(model.layers, 1):
        layer.register_forward_hook(lambda *_, n=number: events.append(f"launch {n}"))

    def logged(name):
        def call(copy, *args, method=getattr(NodeCopy, name)):  # noqa: B008
            events.append(f"{name} {known.index(copy)}")
            return method(copy, *args)

        return mock.patch.object(NodeCopy, name, call)

    nudge(model, 0)
    with logged("propose"), logged("update"):
        loss_of(model).backward()
    assert ", ".join(events) == (
        "propose 0, update 0, propose 1, propose 2, update 1, propose 3, launch 1, "
        "update 2, launch 2, update 3, launch 3"
    )


@with_copies(2)
def test_a_prefetch_that_is_never_used():
    def program(model):
        model.layers[0].set_modules_to_forward_prefetch([model.layers[1]])
        layers = list(model.layers)
        for used in 2, 1, 1, 2:
            with mock.patch.object(
                type(model.layers), "__iter__", lambda _, n=used: iter(layers[:n])
            ):
                yield from training(1)(model)

    assert_same_results(program, pair())


@expand(each("Interleaved1F1B"), slow=each("LoopedBFS", "InterleavedZeroBubble"))
@with_copies(4)
def test_interleaved_pipelines(name):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("pp", "dp"))
    place, x = mesh["pp"].get_local_rank(), randn(8, 101, seed=mesh["dp"].get_local_rank())

    def program(parts):
        stages = [
            pipelining.PipelineStage(
                shard(part, mesh=mesh["dp"], mp_policy=BF16),
                place + 2 * index,
                4,
                torch.device(DEVICE),
                group=mesh["pp"].get_group(),
            )
            for index, part in enumerate(parts)
        ]
        schedule = getattr(pipelining, f"Schedule{name}")(stages, 4, F.mse_loss)
        optimizer = torch.optim.Adam(parts.parameters(), 3e-4)
        for _ in range(3):
            with track() as traffic:
                schedule.step(target=x.bfloat16()) if place else schedule.step(x)
            yield from gradients(parts)
            optimizer.step(), optimizer.zero_grad()
        assert traffic.operations.keys() <= {"fsdp all_gather", "fsdp reduce_scatter"}
        shares.extend(r.bytes_sent / r.bytes_uncompressed for r in traffic.operations.values())

    # The zero-bubble schedules cannot use a parameter twice.
    shares, parts = [], nn.ModuleList([Small(depth=1), Small(depth=1)])
    assert_same_results(program, twins(parts, "lossless"))
    assert min(shares) < 0.3


@pytest.mark.slow
@with_copies(2)
def test_merging_an_adapter_and_generating():
    import peft
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    models = twins(peft.get_peft_model(base, adapters), "lossless")

    def program(model):
        inner = model.base_model.model
        for module in *inner.model.layers, inner:
            fully_shard(module, mp_policy=BF16, reshard_after_forward=True)
        for change in lambda: None, model.merge_adapter, model.unmerge_adapter:
            change()
            with torch.no_grad():
                yield inner(tokens()).logits

    assert_same_results(program, models)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert gathered_by(lambda: models[1].generate(input_ids=tokens(), **options)) < 0.001


@with_copies(2)
def test_a_weight_format_is_not_used_and_needs_no_hardware():
    config = Float8CommConfig(weight_deltas=True)
    with mock.patch.object(hardware, "check_weight_format", side_effect=AssertionError):
        plain, ours = (shard(m, mp_policy=BF16) for m in twins(Llama(64, 1), config))
        for seed in range(2):
            nudge(plain, seed), nudge(ours, seed)
            assert_equal(step(ours), step(plain))
    assert_same_gradients(ours, plain)


@with_copies(2)
def test_under_ddp_only_gradients_are_compressed():
    with track() as traffic:
        step(model := DDP(twins(Llama(64, 1), "4bit")[1]))
    assert traffic.bytes_sent < 0.15 * traffic.bytes_uncompressed
    used = model.module.embedding.weight.grad.any(1).nonzero().flatten().tolist()
    assert set(used) == {token for rank in range(2) for token in tokens(rank).flatten().tolist()}
    with pytest.warns(UserWarning, match="weight deltas have nothing to compress"):
        step(DDP(twins(Llama(64, 1), "lossless")[1]))


@with_copies(2)
def test_a_capture_is_refused():
    _, model = pair()
    with (
        mock.patch.object(hardware, "is_capturing", return_value=True),
        pytest.raises(RuntimeError, match="cannot capture weight_deltas"),
    ):
        loss_of(model)


def test_options_that_cannot_go_with_deltas():
    options = {"store_frozen": True, "fp8_matmul": True, "weight_scaling": DelayedScaling()}
    for name, value in options.items():
        with pytest.raises(ValueError, match=f"{name} cannot work with weight_deltas"):
            Float8CommConfig(weight_deltas=True, weight_format=None, **{name: value})

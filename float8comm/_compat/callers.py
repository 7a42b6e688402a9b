"""Finds which of PyTorch's own features has issued the collective that is being dispatched.

[Note: reading the stack]
An operator's arguments do not say whether it carries activations or a checkpoint, and PyTorch has
no hook around the functions that know. So the stack is read, as far as the innermost module call or
backward, and only for a collective that would otherwise be compressed. Frames of dispatch modes and
of user code may lie in between, so every frame is looked at. Only the names of its file and
function count.
"""

import sys
from collections.abc import Callable, Iterator
from enum import Flag, auto
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from float8comm._compat.autograd import is_in_backward, next_node_number, running_node


class Caller(Flag):
    NONE = 0
    STATE = auto()  # gathers or averages weights or optimiser state
    STATISTICS = auto()  # sums that a loss or a normalisation divides by
    DATA_PARALLEL = auto()  # FSDP's or DDP's flat buffers
    PYTHON_REDUCER = auto()  # DDP's, which sends one parameter's gradient at a time
    PERMUTATION = auto()  # one hop around a ring
    CUDA_GRAPH_TREES = auto()
    # PyTorch makes a shard by the calls that make any new tensor, and has no hook for a subclass.
    SHARD_MAKER = auto()  # FSDP2, DTensor, a checkpoint or ``to_empty``
    FULLY_SHARD = auto()  # as it cuts a parameter into shards
    PADDING_DROPPER = auto()  # FSDP2 or DTensor, as it slices off padding that nobody will read
    COMPILER = auto()  # its wrappers around a function that it must not trace
    FORWARD = auto()  # a module's or a checkpoint's
    RECOMPUTER = auto()  # PyTorch's checkpointing, reentrant or not, as it runs a forward again
    MODULE_CALL = auto()
    BACKWARD = auto()


_FSDP_PARAM = "distributed/fsdp/_fully_shard/_fsdp_param.py"
_TORCH = Path(torch.__file__).parent
# By a folder or file of PyTorch's, and a function in it. An empty name stands for every function.
_CALLERS = {
    ("distributed/tensor/_api.py", "full_tensor"): Caller.STATE,
    ("distributed/_state_dict_utils.py", ""): Caller.STATE,
    ("distributed/checkpoint", ""): Caller.STATE,
    ("distributed/_shard", ""): Caller.STATE,
    ("distributed/algorithms/model_averaging", ""): Caller.STATE,
    ("distributed/tensor/parallel/loss.py", ""): Caller.STATISTICS,
    ("nn/modules/_functions.py", ""): Caller.STATISTICS,  # SyncBatchNorm
    ("distributed/fsdp", ""): Caller.DATA_PARALLEL,
    ("distributed/algorithms/ddp_comm_hooks", ""): Caller.DATA_PARALLEL,
    ("nn/parallel/distributed.py", "_match_all_reduce_for_bwd_pass"): Caller.DATA_PARALLEL,
    ("nn/parallel/distributed.py", "compiled_accum_grad_hook"): Caller.PYTHON_REDUCER,
    ("distributed/_functional_collectives.py", "permute_tensor"): Caller.PERMUTATION,
    ("_inductor/cudagraph_trees.py", ""): Caller.CUDA_GRAPH_TREES,
    (_FSDP_PARAM, ""): Caller.SHARD_MAKER,
    ("distributed/tensor/placement_types.py", ""): Caller.SHARD_MAKER,
    ("distributed/tensor/_redistribute.py", ""): Caller.SHARD_MAKER,
    ("distributed/checkpoint/_state_dict_stager.py", ""): Caller.SHARD_MAKER,
    ("distributed/checkpoint/planner_helpers.py", ""): Caller.SHARD_MAKER,
    ("nn/modules/module.py", "to_empty"): Caller.SHARD_MAKER,
    (_FSDP_PARAM, "_init_sharded_param"): Caller.FULLY_SHARD,
    (_FSDP_PARAM, "reset_sharded_param"): Caller.PADDING_DROPPER,
    ("distributed/tensor/_collective_utils.py", "unpad_tensor"): Caller.PADDING_DROPPER,
    ("_compile.py", ""): Caller.COMPILER,
    ("_dynamo/eval_frame.py", ""): Caller.COMPILER,
    ("nn/modules/module.py", ""): Caller.FORWARD,
    ("utils/checkpoint.py", ""): Caller.FORWARD,
    ("utils/checkpoint.py", "backward"): Caller.RECOMPUTER,
    ("utils/checkpoint.py", "unpack_hook"): Caller.RECOMPUTER,
    ("nn/modules/module.py", "_call_impl"): Caller.MODULE_CALL,
    ("autograd/graph.py", "_engine_run_backward"): Caller.BACKWARD,
}
_CASTS_AND_VIEWS = "ToCopy", "View", "TBackward", "Transpose", "_ToTorch", "_FromTorch"
# A process group's methods, by every name that they have had.
_METHODS = {
    name
    for name in vars(torch.distributed.ProcessGroup)
    if name.replace("_", "").startswith(("all", "reducescatter", "broadcast"))
}


@lru_cache(maxsize=4096)
def _roles(filename: str, function: str) -> Caller | None:
    found = Caller.NONE
    for (path, name), caller in _CALLERS.items():
        if name in ("", function) and Path(filename).is_relative_to(_TORCH / path):
            found |= caller
    return found or None


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yields the stack, outwards from this frame or else from the running one."""
    frame = frame or sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_frame() -> FrameType | None:
    """Returns the frame that called the running function. A thread of C++ has none."""
    return sys._getframe(1).f_back


def _is(role: Caller, frame: FrameType) -> bool:
    roles = _roles(frame.f_code.co_filename, frame.f_code.co_name)
    return roles is not None and role in roles


def callers(until: Caller = Caller.MODULE_CALL | Caller.BACKWARD) -> Caller:
    """Returns who is on the stack, as far as the innermost of ``until``."""
    found = Caller.NONE
    for frame in frames():
        if (roles := _roles(frame.f_code.co_filename, frame.f_code.co_name)) is not None:
            if roles & until:
                break
            found |= roles
    return found


def calls_a_group(frame: FrameType | None) -> bool:
    """Returns whether the frame calls a group's method, and so gets the ``Work`` in Python."""
    return frame is not None and not _METHODS.isdisjoint(frame.f_code.co_names)


def is_in_place(caller: FrameType | None) -> bool:
    """Returns whether the call is one such as ``dist.all_reduce``, and no functional collective.

    A dispatch mode, such as selective checkpointing's, has its frames after the caller's.
    """
    may_be_caller = True
    for frame in frames(caller) if caller else ():
        if _is(Caller.MODULE_CALL, frame):
            break
        if may_be_caller and calls_a_group(frame):
            return True
        if not _is(Caller.COMPILER, frame):
            may_be_caller = frame.f_code.co_name == "__torch_dispatch__"
    return False


def is_in_gradient_hook() -> bool:
    """Returns whether a gradient's hook is running.

    DDP's reducer has no frame. It runs when a gradient is ready, or as a backward ends.
    """
    node = running_node()
    return is_in_backward() and (
        node is None or isinstance(node, torch._C._functions.AccumulateGrad)
    )


def is_next_to_parameters() -> bool:
    """Returns whether all that the running backward node computes is parameters' gradients."""
    node = running_node()
    return node is not None and _feeds_only_parameters(node)


def _feeds_only_parameters(node: Any) -> bool:
    following = [n for n, _ in node.next_functions if n]
    return bool(following) and all(
        _feeds_only_parameters(n)
        if n.name().startswith(_CASTS_AND_VIEWS)
        else isinstance(getattr(n, "variable", None), torch.nn.Parameter)
        for n in following
    )


def module_call() -> FrameType | None:
    """Returns the frame of the innermost call of a module."""
    return next((frame for frame in frames() if _is(Caller.MODULE_CALL, frame)), None)


def is_running(call: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not call:
        frame = frame.f_back
    return frame is call


def is_in_compiled_backward() -> bool:
    node = running_node()
    return node is not None and node.name() == "CompiledFunctionBackward"


def is_recomputing() -> bool:
    """Returns whether the running backward node has started a forward, to get its saved tensors."""
    return Caller.FORWARD in callers(until=Caller.BACKWARD)


def after_recomputing(node: Any, callback: Callable[[int, Any], None]) -> None:
    """Has a reentrant checkpoint report its first new node's number, and its new outputs."""
    if not isinstance(node, CheckpointFunction._backward_cls):  # type: ignore[attr-defined]
        return
    function = node.run_function

    def run_function(*args: Any) -> Any:
        first_node = next_node_number()
        outputs = function(*args)
        callback(first_node, outputs)
        return outputs

    node.run_function = run_function


def is_called_by(caller: Caller) -> bool:
    """Returns whether it is on the stack, inside the innermost call of a module."""
    return caller in callers(until=Caller.MODULE_CALL)


def is_loading_pretrained() -> bool:
    """Returns whether transformers' ``from_pretrained`` is applying a ``TorchAoConfig``."""
    names = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames())
    return ("transformers.integrations.torchao", "convert") in names

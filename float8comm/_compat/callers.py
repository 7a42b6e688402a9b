"""Finds which of PyTorch's own features has issued the collective that is being dispatched.

[Note: reading the stack]
An operator's arguments do not say whether it carries activations or a checkpoint, and PyTorch has
no hook around the functions that know. So the stack is read, as far as the innermost module call or
backward, and only for a collective that would otherwise be compressed. Frames of dispatch modes and
of user code may lie in between, so every frame is looked at. Nothing is written or kept.
"""

import sys
from collections.abc import Iterator
from enum import Flag, auto
from functools import lru_cache
from pathlib import Path
from types import FrameType

import torch

from float8comm._compat.autograd import is_in_backward


class Caller(Flag):
    NONE = 0
    STATE = auto()  # gathers or averages weights or optimiser state
    STATISTICS = auto()  # sums that a loss or a normalisation divides by
    DATA_PARALLEL = auto()  # FSDP's or DDP's flat buffers
    PYTHON_REDUCER = auto()  # DDP's, which sends one parameter's gradient at a time
    PERMUTATION = auto()  # one hop around a ring
    CUDA_GRAPH_TREES = auto()
    BOUNDARY = auto()


_MODULE_CALL = torch.nn.Module._call_impl.__code__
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
    ("nn/modules/module.py", "_call_impl"): Caller.BOUNDARY,
    ("autograd/graph.py", "_engine_run_backward"): Caller.BOUNDARY,
}
# A process group's methods, by every name that they have had.
_METHODS = {
    name
    for name in vars(torch.distributed.ProcessGroup)
    if name.replace("_", "").startswith(("all", "reducescatter", "broadcast"))
}


@lru_cache(maxsize=4096)
def _caller_in(filename: str, function: str) -> Caller | None:
    for (place, name), caller in _CALLERS.items():
        if name in ("", function) and Path(filename).is_relative_to(_TORCH / place):
            return caller
    return None


def callers(frame: FrameType | None) -> Caller:
    found = Caller.NONE
    while frame is not None:
        if (caller := _caller_in(frame.f_code.co_filename, frame.f_code.co_name)) is not None:
            if caller is Caller.BOUNDARY:
                break
            found |= caller
        frame = frame.f_back
    return found


def calls_a_group(frame: FrameType | None) -> bool:
    """Returns whether the frame calls a group's method, and so gets the ``Work`` in Python."""
    return frame is not None and not _METHODS.isdisjoint(frame.f_code.co_names)


def is_in_place(frame: FrameType | None) -> bool:
    """Returns whether the call is one such as ``dist.all_reduce``, and no functional collective.

    A dispatch mode, such as selective checkpointing's, has its frames after the caller's.
    """
    may_be_caller = True
    while frame is not None and frame.f_code is not _MODULE_CALL:
        if may_be_caller and calls_a_group(frame):
            return True
        if frame.f_globals.get("__name__") not in ("torch._compile", "torch._dynamo.eval_frame"):
            may_be_caller = frame.f_code.co_name == "__torch_dispatch__"
        frame = frame.f_back
    return False


def is_in_gradient_hook() -> bool:
    """Returns whether a gradient's hook is running.

    DDP's reducer has no frame. It runs when a gradient is ready, or as a backward ends.
    """
    node = torch._C._current_autograd_node()
    return is_in_backward() and (
        node is None or isinstance(node, torch._C._functions.AccumulateGrad)
    )


def is_next_to_parameters() -> bool:
    """Returns whether all that the running backward node computes is parameters' gradients."""
    node = torch._C._current_autograd_node()
    leaves = [getattr(n, "variable", None) for n, _ in node.next_functions if n] if node else []
    return bool(leaves) and all(isinstance(leaf, torch.nn.Parameter) for leaf in leaves)


def module_call() -> FrameType | None:
    """Returns the frame of the innermost call of a module."""
    return next((frame for frame in _stack() if frame.f_code is _MODULE_CALL), None)


def is_running(call: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not call:
        frame = frame.f_back
    return frame is call


def _stack() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_in_compiled_backward() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "CompiledFunctionBackward"


def is_recomputing() -> bool:
    """Returns whether the running backward node has started a forward, to get its saved tensors."""
    for frame in _stack():
        if frame.f_code.co_name == "_engine_run_backward":
            break
        if frame.f_globals.get("__name__") in ("torch.nn.modules.module", "torch.utils.checkpoint"):
            return True
    return False


def reentrant_checkpoints() -> list[torch.autograd.graph.Node]:
    """Returns the nodes whose backward has started the running one, from the innermost."""
    backward = torch.utils.checkpoint.CheckpointFunction.backward.__code__
    return [frame.f_locals["ctx"] for frame in _stack() if frame.f_code is backward]


# PyTorch makes a shard by the same calls that anyone makes a new tensor by, and has no hook for a
# subclass there. These are modules, and functions in them. An empty name stands for every function.
_FSDP_PARAM = "torch.distributed.fsdp._fully_shard._fsdp_param"
_SHARD_MAKERS = {
    _FSDP_PARAM: "",
    "torch.distributed.tensor.placement_types": "",
    "torch.distributed.tensor._redistribute": "",
    "torch.distributed.checkpoint._state_dict_stager": "",
    "torch.distributed.checkpoint.planner_helpers": "",
    "torch.nn.modules.module": "to_empty",
}
_PADDING_DROPPERS = {
    _FSDP_PARAM: "reset_sharded_param",
    "torch.distributed.tensor._collective_utils": "unpad_tensor",
}


def _is_called_from(functions: dict[str, str]) -> bool:
    for frame in _stack():
        if frame.f_code is _MODULE_CALL:
            break
        if functions.get(frame.f_globals.get("__name__", "")) in ("", frame.f_code.co_name):
            return True
    return False


def is_making_shards() -> bool:
    """Returns whether FSDP2, DTensor, a checkpoint or ``to_empty`` has called the operator."""
    return _is_called_from(_SHARD_MAKERS)


def is_sharding_a_parameter() -> bool:
    """Returns whether ``fully_shard`` is cutting a parameter into shards."""
    return _is_called_from({_FSDP_PARAM: "_init_sharded_param"})


def is_dropping_padding() -> bool:
    """Returns whether FSDP2 or DTensor is slicing off padding, which nobody will read."""
    return _is_called_from(_PADDING_DROPPERS)

"""Checks that every front end makes before anything is sent."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from float8comm import _compat
from float8comm.format import WireFormat, check_compressible

DEFAULT_FORMAT = WireFormat()


def member_group(group: Any) -> dist.ProcessGroup | None:
    """Returns the group to use, or ``None`` if this rank is not in it and has nothing to do."""
    if group is None:
        return _compat.default_group()
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn("this rank is not in the group, so the call does nothing", stacklevel=4)
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, got {type(group).__name__}")
    return group


def group_rank(name: str, group: dist.ProcessGroup, rank: int | None, in_group: int | None) -> int:
    """Returns the rank in the group from PyTorch's pair, such as ``src`` and ``group_src``."""
    if rank is not None and in_group is None:
        in_group = dist.get_group_rank(group, rank)
    elif rank is not None or in_group is None:
        raise ValueError(f"pass exactly one of {name} and group_{name}")
    check_root(in_group, group.size())
    return in_group


def compressible(name: str, tensor: Tensor) -> Tensor:
    """Returns the tensor, if it is ordinary memory of a type that can be compressed."""
    check_compressible(name, tensor)
    if type(tensor) is Tensor:
        return tensor.detach() if tensor.requires_grad else tensor
    tensor = _compat.awaited(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, but this call takes plain tensors; "
            "use float8comm.distributed.functional, or pass the local or dequantized tensor"
        )
    return tensor.detach()


def reduction_factor(op: Any, ranks: int) -> float:
    """Returns what each term of a ``SUM`` or ``AVG`` is multiplied by."""
    name = _compat.reduce_op_name(op)
    if name not in ("sum", "avg"):
        raise ValueError(
            f"reduce op {name.upper()} cannot be compressed; "
            "use SUM or AVG, or call torch.distributed on a plain tensor"
        )
    return 1 / ranks if name == "avg" else 1.0


def split_sizes(
    name: str, splits: Sequence[int] | None, shape: Sequence[int], ranks: int
) -> list[int]:
    """Returns the rows for each rank in an all-to-all."""
    if len(shape) == 0:
        raise ValueError("all-to-all splits dimension 0, but the tensor has no dimensions")
    if splits is None or len(splits) == 0:
        if shape[0] % ranks:
            raise ValueError(
                f"{shape[0]} rows do not divide evenly among {ranks} ranks; pass {name}"
            )
        return [shape[0] // ranks] * ranks
    is_traced = torch.compiler.is_compiling() or torch.SymInt in set(map(type, splits))
    is_negative = any(size < 0 for size in splits) if is_traced else min(splits) < 0
    if len(splits) != ranks or is_negative or sum(splits) != shape[0]:
        raise ValueError(
            f"{name}={list(splits)} must be {ranks} sizes, none negative, "
            f"that add up to the tensor's {shape[0]} rows"
        )
    return list(splits if is_traced else map(int, splits))


def check_root(root: int, ranks: int) -> None:
    if not 0 <= root < ranks:
        raise ValueError(f"rank {root} is not among the group's {ranks} ranks")


def parameter_rows(module: nn.Module, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns a parameter's shape for scaling.

    A convolution's row is a filter, not three taps of one.
    """
    if len(shape) > 2 and hasattr(module, "kernel_size"):
        return shape[0], math.prod(shape[1:])
    return tuple(shape)


def check_whole(name: str, whole: Tensor, part: Tensor, ranks: int) -> None:
    joined = (ranks * math.prod(part.shape[:1]), *part.shape[1:])
    is_flat = whole.ndim == 1 or part.ndim == 1
    if whole.shape not in (joined, (ranks, *part.shape)) and not (
        is_flat and whole.numel() == ranks * part.numel()
    ):
        raise ValueError(
            f"{name} has shape {tuple(whole.shape)}, but {ranks} parts of shape "
            f"{tuple(part.shape)} make {joined}, or {(ranks, *part.shape)} if stacked"
        )


def one_for_each_rank(
    name: str, tensors: Sequence[Tensor], ranks: int, like: Tensor | None = None
) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
    if len(tensors) != ranks:
        raise ValueError(f"{name} has {len(tensors)} tensors, but the group has {ranks} ranks")
    checked = [compressible(f"{name}[{index}]", tensor) for index, tensor in enumerate(tensors)]
    if like is not None and any(tensor.shape != like.shape for tensor in checked):
        raise ValueError(
            f"every tensor in {name} must have shape {tuple(like.shape)}, "
            f"got {[tuple(tensor.shape) for tensor in checked]}; pad them to one shape"
        )
    return checked

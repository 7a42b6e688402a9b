"""DTensor, its placements, and the results of PyTorch's functional collectives."""

from typing import Any

import torch.distributed._functional_collectives as funcol
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Partial, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

# These unwrap to a local tensor, so they handle an operator before any that they might hold.
OUTER_SUBCLASSES = (DTensor, funcol.AsyncCollectiveTensor)


def local_tensor(tensor: Tensor) -> Any:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def awaited(tensor: Tensor) -> Tensor:
    """Returns the plain result of one of PyTorch's functional collectives."""
    return tensor.wait() if isinstance(tensor, funcol.AsyncCollectiveTensor) else tensor


def dtensor_like(x: DTensor, local: Tensor, placements: tuple[Placement, ...]) -> DTensor:
    """Wraps a shard as ``x`` is wrapped. Unlike ``from_local``, it suits an autograd function."""
    stride = x.stride() if local.shape == x._local_tensor.shape else None
    if stride is None or local.stride() != x._local_tensor.stride():
        local, stride = local.contiguous(), make_contiguous_strides_for(x.shape)
    spec = DTensorSpec(x.device_mesh, placements, TensorMeta(x.shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=x.requires_grad)


def partial_op(placement: Partial) -> str:
    return "norm" if hasattr(placement, "norm_type") else placement.reduce_op


def with_mask_applied(placement: Placement, local: Tensor) -> Tensor:
    """Returns a shard with any pending mask applied.

    A row-wise embedding's output holds junk for other ranks' tokens until this zeroes it.
    """
    if (mask := getattr(placement, "mask_buffer", None)) is not None:
        mask.apply_mask(local)
        mask.release_mask()
    return local


def dtensor_holding(local: Tensor, like: DTensor) -> DTensor:
    """Wraps a shard as ``like`` is wrapped.

    Unlike ``from_local``, it leaves a shard on the CPU or on meta where it is.
    """
    return DTensor(local, like._spec, requires_grad=False)


def split_factor(placement: Placement) -> int | None:
    """Returns how many pieces a dimension was cut into before this placement shards each.

    It is ``None`` for a placement that does not shard.
    """
    return getattr(placement, "split_factor", 1 if isinstance(placement, Shard) else None)

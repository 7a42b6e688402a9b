"""A weight that FSDP2 gathers as codes and scales, and that stays FP8 while it is unsharded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8comm import _compat
from float8comm.blocks import Blocks


class _Metadata(NamedTuple):
    rows: int  # unsharded, without padding
    block: tuple[int, ...]
    dtype: torch.dtype
    scale: Tensor | None  # with one rank


def inputs(
    shard: Blocks, parameter: _compat.ShardedParameter, ranks: int
) -> tuple[tuple[Tensor, ...], _Metadata]:
    """Returns what ``fsdp_pre_all_gather`` does. Each row has its own scales, so shards stack."""
    if parameter.shard_dim != 0:
        raise ValueError(
            f"{parameter.owners[0][1]!r} stays in FP8 when gathered, so it must be sharded on "
            f"dimension 0, not {parameter.shard_dim}; leave it out of store_frozen and fp8_matmul"
        )
    shard = shard.refined(0, 1).padded(0, parameter.padded_shard_shape[0])
    codes, scale = shard.qdata.contiguous().view(torch.uint8), shard.scale.contiguous()
    metadata = _Metadata(parameter.shape[0], shard.block, shard.qdata.dtype, None)
    if ranks == 1:  # where FSDP2 before 2.16 drops any input but the first
        return (codes,), metadata._replace(scale=scale)
    return (codes, scale), metadata


def assemble(outputs: Sequence[Tensor], metadata: _Metadata, out: Any) -> Blocks | None:
    """Joins the gathered tensors for ``fsdp_post_all_gather``.

    ``out``, made from the first result, views ``outputs``.
    """
    if out is None:
        scale = outputs[1] if metadata.scale is None else metadata.scale.clone()
        qdata = outputs[0].view(metadata.dtype)
        return Blocks(qdata[: metadata.rows], scale[: metadata.rows], metadata.block)
    if metadata.scale is not None:
        local = _compat.local_tensor(out)
        local.scale.view(metadata.scale.dtype).data.copy_(metadata.scale)
    return None

"""Gradient compression for a model that is already data parallel."""

from torch import nn

from float8comm.config import Float8CommConfig, config_or_default, gradient_spec
from float8comm.distributed.data_parallel import ddp, fsdp
from float8comm.format import check_flags, check_model
from float8comm.module_formats import GradientChoice
from float8comm.scaling.state import CommSpec


def compress_gradients(
    model: nn.Module,
    config: Float8CommConfig | str | None = None,
    *,
    shard: bool = True,
    replicate: bool = True,
) -> None:
    """Sends the gradients of a model under ``fully_shard`` or DDP in ``config.grad_format``.

    Call it on every rank. On NCCL the ranks wait for each other, and connect their communicators.

    Args:
        model: a module that is, or contains, one wrapped by either.
        config: a ``Float8CommConfig``, or a recipe's name. ``None`` is ``"fp8"``.
        shard: compress the reduce-scatter among the ranks that share a copy of the model.
        replicate: compress the all-reduce between copies: HSDP's, or DDP's.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: the recipe is unknown, or the model is under neither wrapper, or has another
            custom comm or hook.
    """
    check_model(model)
    check_flags(shard=shard, replicate=replicate)
    config = config_or_default(config)
    check_is_wrapped(model, "compress_gradients")
    on, off = gradient_spec(config), CommSpec()
    fsdp.compress_gradients(model, GradientChoice(on if shard else off, on if replicate else off))
    for replica in ddp.replicas_under(model):
        ddp.compress_gradients(replica, config if replicate else Float8CommConfig(grad_format=None))


def check_is_wrapped(model: nn.Module, caller: str) -> None:
    if not ddp.replicas_under(model) and not fsdp.groups_under(model):
        kind = type(model)  # other frameworks give their wrappers PyTorch's names
        raise ValueError(
            f"{caller} takes a model that is already under PyTorch's fully_shard, "
            "torch.nn.parallel.DistributedDataParallel or replicate, and this "
            f"{kind.__module__}.{kind.__name__} has none of them; wrap the model in one first. "
            "The first FSDP and other frameworks' own data parallelism cannot be compressed"
        )

"""Describes a DDP's parameters by the modules that own them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat, module_formats
from float8comm.config import Float8CommConfig, gradient_spec
from float8comm.format import HIGH_PRECISION_DTYPES
from float8comm.scaling.state import CommSpec, ParamInfo


def model_of(ddp: DistributedDataParallel) -> nn.Module:
    """Returns the model, or where ``replicate()`` hides it, its parts that have a config."""
    if type(model := _compat.ddp_model(ddp)) is not nn.ParameterList:
        return model
    owners = {p: m for m in module_formats.configured for p in m.parameters(recurse=False)}
    return nn.ModuleList([*dict.fromkeys(owners[p] for p in model if p in owners), model])


def parameters_of(
    ddp: DistributedDataParallel,
) -> Iterator[tuple[nn.Module, str, str | None, nn.Parameter]]:
    """Yields each parameter's module, its name there, its full name, and itself.

    The full name is ``None`` if DDP ignores it.
    """
    model = model_of(ddp)
    names, ignored = module_formats.names_under(model), ddp.parameters_to_ignore
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_ignored = f"{path}.{name}".lstrip(".") in ignored or f"{path}.{name}" in ignored
            yield module, name, None if is_ignored else names[module] + name, parameter


def param_infos(
    ddp: DistributedDataParallel,
    group: dist.ProcessGroup,
    config_of: Callable[[module_formats.Owners], Float8CommConfig],
) -> dict[int, ParamInfo]:
    """Describes each parameter, under its id."""
    params: dict[int, ParamInfo] = {}
    for module, name, label, parameter in parameters_of(ddp):
        is_exact = label is None or parameter.dtype not in HIGH_PRECISION_DTYPES
        spec = CommSpec() if is_exact else gradient_spec(config_of([(module, name)]))
        sizes = group.size(), parameter.numel()
        param = ParamInfo((module, name), label or name, spec, *sizes, partial(_same, parameter))
        params.setdefault(id(parameter), param)
    return params


def check_has_its_parameters(ddp: DistributedDataParallel) -> None:
    """Refuses a change to a DDP whose modules no longer show which parameters are theirs."""
    hidden = set(_compat.ddp_localized_parameters(ddp)) - set(ddp.module.parameters())
    if hidden:
        raise ValueError(
            "under tensor parallelism, DDP's first forward takes the parameters out of their "
            "modules, so compression cannot be changed after it; choose it before that forward, "
            "and use disabled() to turn it off"
        )


def _same(parameter: nn.Parameter) -> nn.Parameter:
    return parameter

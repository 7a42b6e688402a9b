"""``quantize_``, and the handler behind torchao's."""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torchao.quantization
from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig, register_quantize_module_handler

from float8comm import _compat, hardware, stored_weights
from float8comm.config import Float8CommConfig, config_or_default
from float8comm.distributed.data_parallel import ddp, fsdp, module_config, selection
from float8comm.format import check_compressible
from float8comm.tensor import Float8CommTensor

logger = logging.getLogger("float8comm")


class _Choice(NamedTuple):
    module: nn.Module
    name: str
    config: Float8CommConfig


def quantize_(
    model: nn.Module,
    config: Float8CommConfig | FqnToConfig,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> None:
    """Makes a model's weights and gradients travel compressed under ``fully_shard`` or DDP.

    Call it before wrapping the model. It changes only what travels: parameters and checkpoints
    stay exact, unless the config has ``store_frozen``. A later call overrides an earlier one.

    Args:
        model: changed in place, and left as it was if there is an error.
        config: a ``Float8CommConfig``, or torchao's ``FqnToConfig`` of them.
        filter_fn: given a module and its name, whether to take its weights. By default: linear
            layers, convolutions and stacked experts, but not embeddings, weights tied to them,
            output heads, routers or LoRA adapters. The gradients of all parameters are compressed.

    Raises:
        TypeError: an argument has the wrong type, or a chosen weight is not fp32, bf16 or fp16.
        ValueError: the model is already sharded, or a weight cannot be stored or has an all-gather
            of its own.
        UnsupportedHardwareError: a weight's device has no FP8, and ``emulate`` is off.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    _refuse_sharded(model)
    choices: list[_Choice]
    if isinstance(config, FqnToConfig):
        choices, gradients = _choose_by_name(model, config, filter_fn), None
    else:
        if config is None:
            raise TypeError("config=None is not a config; pass Float8CommConfig(...)")
        gradients = config_or_default(config)
        choices = [_Choice(*weight, gradients) for weight in _choose(model, filter_fn)]
    paths = {module: path for path, module in model.named_modules()}
    names = [f"{paths[choice.module]}.{choice.name}".lstrip(".") for choice in choices]
    for choice, name in zip(choices, names, strict=True):
        _check(choice, name)

    if not choices and (gradients is None or gradients.weight_format):
        warnings.warn(
            f"quantize_ found no weights to compress in this {type(model).__name__}; "
            "check the names or the filter_fn that choose them",
            stacklevel=2,
        )
    if gradients is not None:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                _attach_comm_config(module).config = gradients
    for choice in choices:
        _apply(choice)
    for module, prefix in module_config.prefixes(model):
        if comm_config := module_config.comm_config_of(module):
            comm_config.prefix = prefix
    _watch_forward(model)
    taken = [name for name, c in zip(names, choices, strict=True) if c.config.weight_format]
    logger.info("%d weights will travel compressed: %s", len(taken), ", ".join(taken))


def dequantize_(module: nn.Module) -> None:
    """Makes stored weights plain parameters again, with ties kept.

    Args:
        module: a model or a part of one.

    Raises:
        ValueError: an autograd graph or a view still holds a stored weight.
    """
    stored_weights.restore(module)


@register_quantize_module_handler(Float8CommConfig)
def _handle(
    module: nn.Module, config: Float8CommConfig, *, parameter_name: str | None = None
) -> nn.Module:
    _refuse_sharded(module)
    choices = _choices_in(module, config_or_default(config), parameter_name)
    for choice in choices:
        _check(choice, f"{type(choice.module).__name__}.{choice.name}")
    for choice in choices:
        _apply(choice)
    if parameter_name is None:
        _attach_comm_config(module).config = config_or_default(config)
    return module


def _choose(
    model: nn.Module, filter_fn: Callable[[nn.Module, str], bool] | None
) -> list[tuple[nn.Module, str]]:
    if filter_fn is None:
        return list(selection.default_weights(model))
    picked = [module for path, module in model.named_modules() if filter_fn(module, path)]
    return list(dict.fromkeys(w for module in picked for w in selection.own_weights(module)))


def _choices_in(
    module: nn.Module, config: Float8CommConfig, parameter_name: str | None
) -> list[_Choice]:
    if parameter_name is not None:
        return [_Choice(module, parameter_name, config)]
    return [_Choice(*weight, config) for weight in selection.own_weights(module)]


@dataclass
class _Recorder(AOBaseConfig):
    """Lets torchao match names without changing the model, so that all is checked first."""

    config: Float8CommConfig
    choices: list[_Choice]


@register_quantize_module_handler(_Recorder)
def _record(
    module: nn.Module, recorder: _Recorder, *, parameter_name: str | None = None
) -> nn.Module:
    recorder.choices.extend(_choices_in(module, recorder.config, parameter_name))
    return module


def _choose_by_name(model: nn.Module, config: FqnToConfig, filter_fn: object) -> list[_Choice]:
    if filter_fn is not None:
        raise ValueError("FqnToConfig chooses the weights itself; pass no filter_fn with it")
    choices: list[_Choice] = []
    recorders = OrderedDict(
        (name, None if entry is None else _Recorder(config_or_default(entry), choices))
        for name, entry in config.fqn_to_config.items()
    )
    torchao.quantization.quantize_(model, FqnToConfig(recorders), filter_fn=None)
    return choices


def _refuse_sharded(model: nn.Module) -> None:
    if any(map(_compat.is_managed_by_fsdp, model.modules())):
        raise ValueError(
            f"fully_shard has already been applied to this {type(model).__name__}; call quantize_ "
            "before fully_shard, or use float8comm.distributed.compress_gradients for the "
            "gradients alone"
        )


def _check(choice: _Choice, name: str) -> None:
    format = choice.config.weight_format
    if format is None:
        return
    weight = choice.module.get_parameter(choice.name)
    check_compressible(name, weight)
    local = _compat.local_tensor(weight)
    if hasattr(local, "fsdp_pre_all_gather") and not isinstance(local, Float8CommTensor):
        raise ValueError(
            f"{name} is a {type(local).__name__}, which has an all-gather of its own; turn that "
            "off (in torchao, enable_fsdp_float8_all_gather=False), or pass weight_format=None "
            "to compress only the gradients"
        )
    if _is_to_be_stored(weight, choice.config):
        stored_weights.check_replaceable(name, weight)
    if not choice.config.emulate:
        hardware.check_weight_format(format, weight.device)


def _apply(choice: _Choice) -> None:
    module, name, config = choice
    _attach_comm_config(module).weights[name] = config
    weight = module.get_parameter(name)
    if config.weight_format and _is_to_be_stored(weight, config):
        stored_weights.store(module, name, config.weight_format)


def _is_to_be_stored(weight: nn.Parameter, config: Float8CommConfig) -> bool:
    return config.store_frozen and not weight.requires_grad and not stored_weights.is_stored(weight)


def _attach_comm_config(module: nn.Module) -> module_config.ModuleCommConfig:
    comm_config = module_config.add_comm_config(module)
    ddp.reread_configs()
    _watch_forward(module)  # the root may be a container, whose own hooks never run
    _compat.on_fsdp_init(module, partial(fsdp.install_comms, comm_config))
    return comm_config


def _watch_forward(module: nn.Module) -> None:
    if not _compat.has_forward_pre_hook(module, _before_forward):
        module.register_forward_pre_hook(_before_forward)


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_exporting():
        _warn_of_tracing()
    _install_in_running_ddp()
    _guard_compiled_code_on_ddp()
    if not torch.compiler.is_compiling() and _compat.is_managed_by_fsdp(module):
        # Normally done already. If it failed then, it must fail again rather than go uncompressed.
        comm_config = next(filter(None, map(module_config.comm_config_of, module.modules())), None)
        if comm_config is not None:
            fsdp.install_comms(comm_config)
            if not comm_config.sharded:
                raise ValueError(
                    "quantize_ cannot work with FullyShardedDataParallel; use fully_shard"
                )
            _compat.remove_forward_pre_hook(module, _before_forward)  # its work is done


def _guard_compiled_code_on_ddp() -> None:
    """Compiled code skips the installation, so it must be compiled again under another DDP.

    Reading this attribute makes the compiler guard on it. A hook that DDP called on the modules it
    wraps would replace this.
    """
    if (replica := _compat.running_ddp()) is not None and not replica._float8comm_has_looked:
        raise RuntimeError("this DDP ran a compiled module before its gradients were compressed")


@torch.compiler.assume_constant_result
def _warn_of_tracing() -> None:
    warnings.warn(
        "a traced model forgets quantize_; call compress_gradients on it once it is data parallel",
        stacklevel=2,
    )


@torch.compiler.assume_constant_result  # so the compiler runs it once, and breaks no graph
def _install_in_running_ddp() -> None:
    if (replica := _compat.running_ddp()) is not None:
        ddp.install_comms(replica)
        replica._float8comm_has_looked = True

"""``quantize_``, and the handler behind torchao's."""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torchao.quantization
from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig, register_quantize_module_handler

from float8comm import _compat, hardware, module_formats, selection, stored_weights
from float8comm._compat.callers import is_loading_pretrained
from float8comm.attach import activations
from float8comm.attach.attachment import Attachment, detach
from float8comm.config import Float8CommConfig, checked_config, sends_weights_compressed
from float8comm.distributed.data_parallel import ddp, fsdp
from float8comm.format import check_model

logger = logging.getLogger("float8comm")


class _Choice(NamedTuple):
    module: nn.Module
    name: str
    config: Float8CommConfig


def quantize_(
    model: nn.Module,
    config: Float8CommConfig | FqnToConfig | str,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> None:
    """Makes a model's weights and gradients travel compressed under ``fully_shard`` or DDP.

    With an ``activation_format``, so do its activations under tensor, sequence, context and expert
    parallelism. Call it before or after wrapping the model. It changes only what travels:
    parameters and checkpoints stay exact, unless the config has ``store_frozen``. A later call
    replaces all earlier ones, from the next forward. With a ``filter_fn`` or an ``FqnToConfig`` it
    adds to them, and the weights that it does not choose keep their formats.

    Args:
        model: changed in place, and left as it was if there is an error.
        config: a ``Float8CommConfig``, a recipe's name such as ``"accurate"``, or torchao's
            ``FqnToConfig`` of either.
        filter_fn: given a module and its name, whether to take its weights. By default: linear
            layers, convolutions and stacked experts, but not embeddings, weights tied to them,
            a stem or head outside the blocks, routers, LoRA adapters or fake-quantized layers; with
            ``weight_deltas``, every parameter. A weight that is quantized already, fp64 or complex
            is never rounded. All dense gradients in fp32, bf16 or fp16 are compressed.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: the recipe is unknown, ``store_frozen`` comes after ``fully_shard``, a weight
            cannot be stored, or the wrapper has another custom comm or hook.
        UnsupportedHardwareError: a sharded or stored weight's device has no FP8, and ``emulate`` is
            off. If the model is sharded later, its first forward raises this.
    """
    check_model(model)
    if isinstance(config, FqnToConfig):
        choices, gradients = _choose_by_name(model, config, filter_fn), None
    else:
        gradients = _own_config(config)
        choices = _choose(model, filter_fn, gradients)
    replaces_earlier = gradients is not None and filter_fn is None
    paths = {module: path for path, module in model.named_modules()}
    named = {f"{paths[choice.module]}.{choice.name}".lstrip("."): choice for choice in choices}
    configs = {choice.module: choice.config for choice in named.values()}
    if gradients is not None:
        configs = dict.fromkeys(filter(module_formats.has_parameters, paths), gradients)

    checks = _Checks(fsdp.Shardings())
    for module, own in configs.items():
        checks.check_gradients(module, own)
    for name, choice in named.items():
        checks.check_weight(choice, name)
    checks.check_together(named.values(), replaced=configs if replaces_earlier else ())
    for replica in ddp.replicas_under(model, start=False):
        ddp.check_has_its_parameters(replica)
        if any(own.grad_format for own in configs.values()):
            ddp.check_can_compress(replica)

    if not named and (
        gradients is None
        or (sends_weights_compressed(gradients) and not gradients.activation_format)
    ):
        warnings.warn(
            f"quantize_ found no weights to compress in this {type(model).__name__}; "
            "check the names or the filter_fn that choose them",
            stacklevel=2,
        )
    attachment = Attachment()
    attachment.add(module_formats.unwrapped(model))
    for module in configs if gradients is not None else ():
        attachment.configure(module, configs[module], forgets_weights=replaces_earlier)
    for choice in named.values():
        _apply(attachment, choice)
    for module, prefix in module_formats.prefixes(model):
        if row := module_formats.row_of(module):
            row.prefix = prefix
            attachment.add(module)
    if gradients is not None:
        activations.attach(model, gradients)
    taken = [name for name, choice in named.items() if sends_weights_compressed(choice.config)]
    logger.info("%d weights will travel compressed: %s", len(taken), ", ".join(taken))


def dequantize_(module: nn.Module) -> None:
    """Undoes ``quantize_`` and ``compress_gradients``. Call it between steps, on every rank.

    Stored weights become plain parameters, with ties kept. Where only a part of a model is undone,
    the rest starts its scaling state and residuals afresh.

    Args:
        module: a model or a part of one, wrapped or not.

    Raises:
        TypeError: it is not a module.
        ValueError: an autograd graph or a view still holds a stored weight, or a DDP has
            already run the model under tensor parallelism.
    """
    check_model(module, "module")
    found = dict.fromkeys(map(fsdp.Shardings().root_of, module.modules()))
    roots = [root for root in found if root is not None]
    replicas = ddp.hooked_around(module)
    for replica in replicas:
        ddp.check_has_its_parameters(replica)
        ddp.installer.update(replica)  # a hook that was just registered came before this call
    for root in roots:
        fsdp.prepare_for_change(root)
    stored_weights.restore(module)
    detach(module)
    for root in roots:
        fsdp.undo(root)
    for replica in replicas:
        ddp.installer.update(replica)


@register_quantize_module_handler(Float8CommConfig)
def _handle(
    module: nn.Module, config: Float8CommConfig, *, parameter_name: str | None = None
) -> nn.Module:
    attachment, shardings = Attachment.for_torchao(config)
    checks, config = _Checks(shardings), checked_config(config)
    if not config.store_frozen and is_loading_pretrained():
        raise ValueError(
            "from_pretrained freezes each layer that it gives a TorchAoConfig, so this model could "
            "not train; load it with no quantization_config, and then call float8comm.quantize_"
        )
    # torchao does not say whether its default has picked the module.
    choices = _choices_in(module, config, parameter_name, is_named=parameter_name is not None)
    checks.check_gradients(module, config)
    for choice in choices:
        checks.check_weight(choice, f"{type(choice.module).__name__}.{choice.name}")
    for choice in choices:
        _apply(attachment, choice)
    if parameter_name is None:
        attachment.configure(module, config)
    return module


def _own_config(config: object) -> Float8CommConfig:
    if isinstance(config, AOBaseConfig) and not isinstance(config, Float8CommConfig):
        raise TypeError(
            f"{type(config).__name__} is one of torchao's configs; pass it to "
            "torchao.quantization.quantize_, which also takes an FqnToConfig that holds both kinds"
        )
    return checked_config(config)


def _choose(
    model: nn.Module, filter_fn: Callable[[nn.Module, str], bool] | None, config: Float8CommConfig
) -> list[_Choice]:
    if filter_fn is None:
        default = selection.every_weight if config.weight_deltas else selection.default_weights
        return [_choice(*weight, config, is_named=False) for weight in default(model)]
    picked = {module for path, module in model.named_modules() if filter_fn(module, path)}
    weights = selection.filtered_weights(model, lambda module, _: module in picked)
    return [_choice(module, name, config, is_named=module in picked) for module, name in weights]


def _choice(module: nn.Module, name: str, config: Float8CommConfig, *, is_named: bool) -> _Choice:
    """``is_named`` says that the user asked for this very layer."""
    is_spared = not is_named and selection.is_fake_quantized(module)
    if is_spared or not selection.can_round(module, _parameter(module, name)):
        config = selection.without_rounding(config)
    return _Choice(module, name, config)


def _choices_in(
    module: nn.Module, config: Float8CommConfig, parameter_name: str | None, *, is_named: bool
) -> list[_Choice]:
    if config.activation_format:
        raise ValueError(
            "activation_format applies to a whole model, not to one layer at a time; pass the "
            "config itself to float8comm.quantize_"
        )
    if parameter_name is not None:
        return [_choice(module, parameter_name, config, is_named=is_named)]
    return [
        _choice(owner, name, config, is_named=is_named and owner is module)
        for owner, name in selection.own_weights(module)
    ]


@dataclass
class _Recorder(AOBaseConfig):
    """Lets torchao match names without changing the model, so that all is checked first."""

    config: Float8CommConfig
    choices: list[_Choice]


@register_quantize_module_handler(_Recorder)
def _record(
    module: nn.Module, recorder: _Recorder, *, parameter_name: str | None = None
) -> nn.Module:
    recorder.choices.extend(_choices_in(module, recorder.config, parameter_name, is_named=True))
    return module


def _choose_by_name(model: nn.Module, config: FqnToConfig, filter_fn: object) -> list[_Choice]:
    if filter_fn is not None:
        raise ValueError("FqnToConfig chooses the weights itself; pass no filter_fn with it")
    choices: list[_Choice] = []
    recorders = OrderedDict(
        (name, None if entry is None else _Recorder(_own_config(entry), choices))
        for name, entry in config.fqn_to_config.items()
    )
    torchao.quantization.quantize_(model, FqnToConfig(recorders), filter_fn=None)
    return choices


@dataclass
class _Checks:
    """Refuses what cannot be done, before anything is changed."""

    shardings: fsdp.Shardings

    def check_weight(self, choice: _Choice, name: str) -> None:
        module, own_name, config = choice
        weight, sharded = _parameter(module, own_name), self.shardings.group_of((module, own_name))
        if sharded and _is_to_be_stored(weight, config):
            raise ValueError(
                f"store_frozen cannot be applied to {name}, which fully_shard already holds; "
                "call quantize_ before fully_shard, or drop store_frozen"
            )
        if sharded:
            fsdp.check_weight(*sharded, config)
        elif (config.store_frozen or config.fp8_matmul) and not config.emulate:
            assert config.weight_format is not None
            # Other weights are gated only once FSDP2 has them, since DDP sends none.
            hardware.check_weight_format(config.weight_format, weight.device)
        if _is_to_be_stored(weight, config):
            stored_weights.check_replaceable(name, weight)

    def check_together(self, choices: Iterable[_Choice], replaced: Container[nn.Module]) -> None:
        new = {(module, name): config for module, name, config in choices}
        for group in {found[0] for found in map(self.shardings.group_of, new) if found}:
            owners = [parameter.owners for parameter in group.parameters]
            owners = [o for o in owners if o[0] in new or o[0][0] not in replaced]
            fsdp.check_together([new.get(o[0]) or module_formats.weight_config(o) for o in owners])

    def check_gradients(self, module: nn.Module, config: Float8CommConfig) -> None:
        if _compat.is_managed_by_fsdp(module) and self.shardings.root_of(module) is None:
            raise ValueError(fsdp.FIRST_FSDP)
        for name, _ in module.named_parameters(recurse=False):
            if config.grad_format and (sharded := self.shardings.group_of((module, name))):
                fsdp.check_gradients(sharded[0])


def _apply(attachment: Attachment, choice: _Choice) -> None:
    module, name, config = choice
    attachment.configure(module, weights={name: config})
    if config.weight_format and _is_to_be_stored(_parameter(module, name), config):
        stored_weights.store(module, name, config.weight_format)


def _parameter(module: nn.Module, name: str) -> nn.Parameter:
    """Returns a parameter without reading its attribute, which under SimpleFSDP would gather it."""
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))[name]


def _is_to_be_stored(weight: nn.Parameter, config: Float8CommConfig) -> bool:
    return config.store_frozen and not weight.requires_grad and not stored_weights.is_stored(weight)

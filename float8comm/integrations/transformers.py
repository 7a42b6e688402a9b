"""For transformers and TRL: ``enable``, ``save_fp8`` and ``sync_to_vllm``."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer

from float8comm import stored_weights
from float8comm._compat.transformers import meshes_of, replace_weight_transfer, with_optimizer_state
from float8comm.config import Float8CommConfig, weight_spec
from float8comm.export import on_first_rank
from float8comm.export.save import save_fp8
from float8comm.export.sender import WeightSender
from float8comm.format import WireFormat, describe
from float8comm.integrations.settings import ACROSS_NODES, FilterFn, Settings
from float8comm.integrations.steps import StepTracker

__all__ = ["enable", "save_fp8", "sync_to_vllm"]

_NAME = "float8comm"  # of the folder in a checkpoint, and of the mark on a trainer
_MESH_DIMENSIONS = ("tp", "ep")


def enable(
    trainer: Trainer,
    config: Float8CommConfig | str | None = None,
    *,
    filter_fn: FilterFn | None = None,
    activation_format: WireFormat | None = ACROSS_NODES,
    min_bytes: int | None = None,
) -> None:
    """Compresses a trainer's traffic under DDP, FSDP2, and tensor or expert parallelism.

    Call it on every rank, before ``train()``. A reference model is rounded as the policy is, the
    output head's activations stay exact, checkpoints hold the ``CommState``, and the logs show the
    share of the bytes that was sent.

    Args:
        trainer: transformers' ``Trainer``, or a subclass such as TRL's.
        config: for weights and gradients; or a recipe's name. ``None`` is ``"accurate"``, which
            moves trained weights far less than ``"fp8"`` does.
        filter_fn: chooses the weights, as for ``quantize_``.
        activation_format: replaces the config's. By default it is ``WireFormat()``, except among
            GPUs that share a node and under ``"lossless"`` or ``"16bit"``. ``None`` leaves
            activations exact.
        min_bytes: replaces the config's ``activation_min_bytes``.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: the recipe is unknown, or the trainer is already enabled, or uses DeepSpeed, the
            first FSDP, ``model_init``, or a reference that cannot be rounded as the policy is.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
    config = "accurate" if config is None else config
    settings = Settings(config, filter_fn, activation_format, min_bytes)
    check_supported(trainer)
    policy, reference = trainer.model, getattr(trainer, "ref_model", None)
    assert policy is not None
    is_sharded = trainer.is_fsdp_enabled or _is_sharded(policy)
    rounding = _rounding(settings, policy, is_sharded)
    if rounding and getattr(trainer.args, "precompute_ref_log_probs", False):
        raise ValueError(
            f"precompute_ref_log_probs ran the reference with exact {_listed(rounding)}, and the "
            "policy's would be rounded; turn it off, or leave those uncompressed"
        )
    # An adapter's reference is the policy itself, and with no beta there is none.
    has_reference = hasattr(trainer, "ref_model") and getattr(trainer, "beta", None) != 0
    if "activations" in rounding and has_reference:
        _check_routed_alike(policy)
    if reference is not None:  # first, since it is sharded first and so may refuse more
        if is_sharded:
            _warn_if_coarse(settings.config)
        _treat_alike(reference, policy, settings, rounding)
    if rounding or is_sharded or settings.config.activation_format or not _groups_of(policy):
        _quantize(policy, settings, is_sharded)
    _track_steps(trainer)


def sync_to_vllm(trainer: Trainer, directory: str | os.PathLike[str], **options: Any) -> None:
    """Makes a TRL trainer send its weights to its vLLM server as exact changes, through files.

    Call it on every rank, before ``train()``. The server must have been started with
    ``--weight-transfer-config '{"backend": "float8comm"}'``.

    Args:
        trainer: one of TRL's, with ``use_vllm=True`` and ``vllm_mode="server"``.
        directory: a path or an fsspec URL, which means the same to every rank and to the server.
        options: for ``WeightSender``.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: the trainer has no server, or that takes its weights another way.
        OSError: the server fails or cannot be reached. Other ranks than 0 raise ``RuntimeError``.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers Trainer, got {type(trainer).__name__}")
    generation: Any = getattr(trainer, "vllm_generation", None)
    if generation is None or generation.mode != "server":
        raise ValueError('this needs a TRL trainer with use_vllm=True and vllm_mode="server"')
    if generation.lora_sync:
        raise ValueError(
            "TRL sends only the adapter to a server that has --enable-lora; start it without that "
            "flag, or leave out sync_to_vllm"
        )
    sender, location = WeightSender(generation.model, directory, **options), os.fspath(directory)
    if "://" not in location:  # the server has another working directory
        location = os.path.abspath(os.path.expanduser(location))

    def post(route: str, **body: Any) -> None:
        import requests  # which TRL needs, and transformers does not

        # TRL's own session would retry, and so hide the first error.
        response = requests.post(f"{generation.vllm_client.base_url}/{route}", json=body)
        if not response.ok:
            raise OSError(f"vLLM's /{route} failed: {response.text}")

    def connect() -> None:
        config = generation.vllm_client.get_server_info()["weight_transfer_config"]
        if config["backend"] != _NAME:
            raise ValueError(
                f"the server's backend is {config['backend']}; start it with "
                """--weight-transfer-config '{"backend": "float8comm"}'"""
            )
        post("init_weight_transfer_engine", init_info={"directory": location})

    def load(version: int) -> None:  # TRL then resets the prefix cache
        post("start_weight_update")
        post("update_weights", update_info={"version": version})
        post("finish_weight_update", weight_version=str(version))

    on_first_rank(connect)
    replace_weight_transfer(generation, lambda: on_first_rank(partial(load, sender.send())))


def _quantize(model: nn.Module, settings: Settings, is_sharded: bool) -> None:
    try:  # tensor parallelism may split the vocabulary, and then sums a whole hidden state
        table = _unwrapped(model).get_input_embeddings()
    except (AttributeError, NotImplementedError):
        table = None
    settings.quantize_(
        model,
        is_sharded=is_sharded,
        has_activations=bool(_groups_of(model)),
        extra_layers=[table] if isinstance(table, nn.Embedding) else [],
    )


def check_supported(trainer: Trainer) -> None:
    if hasattr(trainer, _NAME):
        raise ValueError("float8comm is already enabled on this trainer")
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled or (plugin is not None and plugin.fsdp_version != 2):
        raise ValueError(
            "float8comm cannot work with DeepSpeed or the first FSDP; use DDP or FSDP2"
        )
    if trainer.model_init is not None:
        raise ValueError("train() would replace the model with model_init's; pass model instead")


def _is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def _groups_of(model: nn.Module) -> list[dist.ProcessGroup]:
    """Returns the groups that carry a model's activations and tokens."""
    meshes = meshes_of(_unwrapped(model), _MESH_DIMENSIONS)
    meshes += {p.device_mesh: None for p in model.parameters() if isinstance(p, DTensor)}
    named = [
        (m, name) for m in meshes for name in _MESH_DIMENSIONS if name in (m.mesh_dim_names or ())
    ]
    groups = dict.fromkeys(mesh.get_group(name) for mesh, name in named)
    return [group for group in groups if group.size() > 1]


def _unwrapped(model: nn.Module) -> Any:
    """Returns the transformers model inside PEFT's or the compiler's wrapper."""
    return next((m for m in model.modules() if isinstance(m, PreTrainedModel)), model)


def _rounding(settings: Settings, model: nn.Module, is_sharded: bool) -> set[str]:
    """Returns what compression changes in this model's forward: weights, activations or both."""
    config, parameters, rounded = settings.config, list(model.parameters()), set()
    stores_weights = config.store_frozen and not all(p.requires_grad for p in parameters)
    if stores_weights or (is_sharded and weight_spec(config).format):
        rounded.add("weights")
    if any(settings.format_on(group, parameters[0].device) for group in _groups_of(model)):
        rounded.add("activations")
    return rounded


def _listed(rounding: set[str]) -> str:
    return " and ".join(sorted(rounding, reverse=True))


def _treat_alike(
    reference: nn.Module, policy: nn.Module, settings: Settings, rounding: set[str]
) -> None:
    """Rounds a reference model as the policy is.

    Any difference in their rounding would count as the policy having moved.
    """
    is_sharded = _is_sharded(reference)
    with ExitStack() as stack:
        if settings.config.store_frozen:
            stack.enter_context(_frozen_like(reference, policy))
        if (own := _rounding(settings, reference, is_sharded)) != rounding:
            raise ValueError(
                f"compression would round the policy's {_listed(rounding) or 'gradients alone'} "
                f"but the reference model's {_listed(own) or 'nothing'}, so equal weights would "
                "not give equal log-probabilities; load both with the same DistributedConfig and "
                'pass ref_model, or use the "lossless" recipe'
            )
        if own or is_sharded or (settings.config.activation_format and _groups_of(reference)):
            _quantize(reference, settings, is_sharded)


def _warn_if_coarse(config: Float8CommConfig) -> None:
    if (format := weight_spec(config).format) and format.dtype != torch.int8:
        warnings.warn(
            f"weights travel as {describe(format)}, whose rounding can swamp the small difference "
            'between a policy and its reference model; use the "accurate" or "lossless" recipe',
            stacklevel=3,
        )


def _check_routed_alike(policy: nn.Module) -> None:
    """Raises if the reference's tokens would take another route than the policy's.

    Where an expert group shares a batch, "auto" sums a forward that needs no gradient.
    """
    layout = getattr(getattr(_unwrapped(policy), "config", None), "distributed_config", None)
    is_automatic = getattr(layout, "ep_implementation", None) == "auto"
    if layout is not None and is_automatic and 1 < layout.ep_size == layout.tp_size:
        raise ValueError(
            'with ep_implementation="auto", the reference\'s tokens travel by all-reduce and the '
            "policy's by all-to-all, so equal weights would not give equal log-probabilities; load "
            'each model with DistributedConfig(ep_implementation="all_to_all"), or pass '
            "activation_format=None"
        )


@contextmanager
def _frozen_like(reference: nn.Module, policy: nn.Module) -> Iterator[None]:
    """Freezes the reference like the policy, so that ``store_frozen`` takes the same weights."""
    named = _unwrapped(policy).named_parameters()
    trained = {name.replace(".base_layer", "") for name, p in named if p.requires_grad}
    before = {p: p.requires_grad for p in reference.parameters()}
    for name, parameter in _unwrapped(reference).named_parameters():
        parameter.requires_grad_(name in trained)
    try:
        yield
    finally:
        for parameter, required_grad in before.items():
            parameter.requires_grad_(required_grad and not stored_weights.is_stored(parameter))


def _track_steps(trainer: Any) -> None:
    """Wraps a trainer's steps, logs and checkpoints."""
    steps, step, log = StepTracker(), trainer.training_step, trainer.log

    def bound() -> StepTracker:  # train() wraps the model, and a later call may wrap it anew
        if steps.model is not trainer.model_wrapped:
            steps.bind(trainer.model_wrapped)
        return steps

    @wraps(step)
    def counted_step(*args: Any, **kwargs: Any) -> Any:
        scaler = getattr(trainer.accelerator, "scaler", None)
        with steps.step() if scaler is None else bound().step(scaler):
            return step(*args, **kwargs)

    @wraps(log)
    def log_with_share(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        log(logs | steps.take_logs() if "loss" in logs else logs, *args, **kwargs)

    setattr(trainer, _NAME, steps)
    trainer.training_step, trainer.log = counted_step, log_with_share
    with_optimizer_state(
        trainer,
        save=lambda checkpoint: bound().save(os.path.join(checkpoint, _NAME)),
        load=lambda checkpoint: bound().load(os.path.join(checkpoint, _NAME)),
    )

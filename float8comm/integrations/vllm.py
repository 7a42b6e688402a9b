"""vLLM's weight transfer backend "float8comm", which reads a ``WeightSender``'s directory.

``update_weights`` only reads and checks a version, and ``finish_weight_update`` loads it. vLLM
cannot undo a reload, so no worker may start one until every worker has the whole version.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.transformers_utils.config import get_safetensors_params_metadata

from float8comm.export.receiver import WeightReceiver, shapes_held_by
from float8comm.export.shards import SCALE_SUFFIX

_Shapes = dict[str, tuple[int, ...]]


@dataclass
class InitInfo(WeightTransferInitInfo):
    directory: str


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    version: int  # required, since workers that each took the newest could differ


class DirectoryEngine(WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._receiver: WeightReceiver | None = None
        self._pending: tuple[Iterator[tuple[str, Tensor]], _Shapes] | None = None
        self._loaded_shapes: _Shapes = {}  # empty while vLLM serves its own checkpoint

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        methods = (getattr(module, "quant_method", None) for module in self.model.modules())
        has_exact_experts = any(isinstance(m, UnquantizedFusedMoEMethod) for m in methods)
        if has_exact_experts and self.device.type == "cpu":
            raise NotImplementedError(
                "on a CPU, vLLM packs experts that are not FP8 only when it starts, so an update "
                "would garble them; serve save_fp8's folder and send FP8, or use a GPU"
            )
        self._receiver = WeightReceiver(init_info.directory)

    def start_weight_update(self) -> None:
        self._pending = None

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self._pending = None
        try:
            self._pending = self._read(update_info.version)
        finally:
            # vLLM ends an update only on the workers that raise, and the rest could start no other.
            is_read = _on_all_workers(self._pending is not None)
        if not is_read:
            raise RuntimeError(f"another worker could not read version {update_info.version}")

    def finish_weight_update(self) -> None:
        if self._pending is None:
            raise RuntimeError("no version was read; call update_weights first")
        (weights, shapes), self._pending = self._pending, None
        start_reload(self.model)
        try:
            self.model.load_weights(weights)
            finish_reload(self.model, self.model_config, self.device)
        except Exception:
            if not self._loaded_shapes:  # only the model knows whether it takes these names
                self._restore_checkpoint()
            raise
        self._loaded_shapes = shapes

    def shutdown(self) -> None:
        self._receiver = self._pending = None

    def _read(self, version: int) -> tuple[Iterator[tuple[str, Tensor]], _Shapes]:
        if self._receiver is None:
            raise RuntimeError("no directory was given; call init_weight_transfer_engine first")
        if version is None:
            raise ValueError("version must be a number, so that all workers read the same")
        weights, shapes = self._receiver.weights(version), shapes_held_by(self._receiver)
        if served := self._loaded_shapes:
            _check_alike(shapes, served, shapes.keys() | served.keys())
        else:
            self._check_against_checkpoint(shapes)
        return weights, shapes

    def _check_against_checkpoint(self, shapes: _Shapes) -> None:
        """Passes over other names, since a checkpoint may have older ones, or a draft's layers."""
        config = self.model_config
        stored = get_safetensors_params_metadata(config.model, revision=config.revision)
        served = {name: tuple(entry["shape"]) for name, entry in stored.items() if "shape" in entry}
        in_layers = {name for name, _ in self.model.named_parameters() if ".layers." in name}
        names = served.keys() & (shapes.keys() | in_layers)
        _check_alike(shapes, served, names | {name + SCALE_SUFFIX for name in names})

    def _restore_checkpoint(self) -> None:
        with suppress(Exception):  # or the next reload would count what this one has loaded
            finish_reload(self.model, self.model_config, self.device)
        start_reload(self.model)
        get_model_loader(self.vllm_config.load_config).load_weights(self.model, self.model_config)
        finish_reload(self.model, self.model_config, self.device)


def _check_alike(sent: _Shapes, served: _Shapes, names: Iterable[str]) -> None:
    """vLLM's loaders would cut a larger tensor to size, or cast one to FP8 with no scales."""
    if name := min((name for name in names if sent.get(name) != served.get(name)), default=None):
        raise ValueError(
            f"{name} is {sent.get(name, 'absent')} in this version, but "
            f"{served.get(name, 'absent')} in vLLM's model; start vLLM from the same model, and "
            "send FP8 just if that is save_fp8's folder, with the same block_size"
        )


def _on_all_workers(is_true: bool) -> bool:
    flag = torch.tensor(int(is_true), device="cpu")
    for group in get_tp_group(), get_pp_group():
        dist.all_reduce(flag, dist.ReduceOp.MIN, group.cpu_group)
    return bool(flag)

"""Pipeline stages."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining.stage import _PipelineStage

from float8comm._compat.groups import default_group

TracedPipelineStage = _PipelineStage


def stages_of(schedule: Any) -> list[Any]:
    return schedule._stages if hasattr(schedule, "_stages") else [schedule._stage]


class Stage:
    """What a pipeline stage sends and receives, by position among its outputs and inputs."""

    def __init__(self, stage: Any) -> None:
        self._stage = stage
        self.index: int = stage.stage_index
        self.count: int = stage.num_stages
        self.device = torch.device(stage.device)
        self.group: dist.ProcessGroup = stage.group or default_group()

    @property
    def trains(self) -> bool:
        return self._stage.has_backward and torch.is_grad_enabled()

    def outputs(self, chunk: int) -> Sequence[Tensor]:
        if hasattr(self._stage, "_forward_chunk_states"):  # 2.16
            return self._stage._forward_chunk_states[chunk].live_outputs
        return self._stage.fwd_cache[chunk][0]

    def destinations(self) -> list[tuple[int, int]]:
        """Returns the output and the stage of each forward send, in order."""
        sends = sorted(self._stage.act_send_info.items())
        return [(position, to) for position, stages in sends for to in stages if to is not None]

    def sources(self) -> list[tuple[int, int]]:
        """Returns the input and the stage of each forward receive, in order."""
        infos = enumerate(self._stage.args_recv_info[0])
        return [(i, info.source) for i, info in infos if getattr(info, "source", None) is not None]

    def gradients_sent(self, chunk: int) -> list[int]:
        stage = self._stage
        if not stage.has_backward or stage.is_first:
            return []
        positions = [position for position, _ in self.sources()]
        if hasattr(stage, "_get_grad_send_meta"):  # after 2.11
            return [i for i in positions if stage._get_grad_send_meta(i) is not None]
        return positions

    def gradients_received(self, chunk: int) -> list[int]:
        infos = self._stage.grad_recv_info[chunk]
        if hasattr(self._stage, "_get_grad_send_meta"):
            return [position for position, info in enumerate(infos) if info.buffer is not None]
        return [position for position, _ in self.destinations()]

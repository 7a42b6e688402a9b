"""Decides what each of a group's gathers must send under ``weight_deltas``, alike on every rank."""

from typing import NamedTuple

from torch import Tensor

from float8comm import _compat
from float8comm.distributed import algorithms
from float8comm.distributed.algorithms import plans
from float8comm.distributed.data_parallel.gather_mode import GatherMode
from float8comm.distributed.transport.launch import Call
from float8comm.scaling.state import CompressionState, Contents
from float8comm.scaling.weight_copy import Changes, WeightCopy


class Due(NamedTuple):
    sent: tuple[bool, ...] | None  # for each parameter; None for all of them, exact
    first_key: int
    omits_frozen: bool = False

    def gather(self, call: Call, contents: Contents, copy: WeightCopy, parts: Tensor) -> None:
        sent = self.sent and tuple([self.sent[key - self.first_key] for key in contents.keys])
        geometry = call.transport.geometry
        if self.omits_frozen and sent and not all(sent) and copy.geometry is geometry:
            row = plans.rank_order(geometry).own
            copy.check_unchanged(contents.segments, sent, parts[call.rank], row)
        algorithms.gather_differences(call, contents.segments, sent, copy, parts)


class WeightDeltas:
    def __init__(
        self, compression: CompressionState, group: _compat.ParameterGroup, first_key: int
    ) -> None:
        self._compression, self._group, self._first_key = compression, group, first_key
        self._mode, self._changes = GatherMode.of(group), Changes()
        self._resyncs, self._optimizer_calls = -1, 0  # as of the last gather
        self.has_missed_a_gather = False

    @staticmethod
    def if_any(
        compression: CompressionState, group: _compat.ParameterGroup
    ) -> "WeightDeltas | None":
        keys = [compression.key_of[parameter.owners[0]] for parameter in group.parameters]
        is_on = any(compression.params[key].spec.weight_deltas for key in keys)
        return WeightDeltas(compression, group, keys[0]) if is_on else None

    def next_gather(self) -> Due:
        parameters = self._group.sharded_parameters
        nothing = Due((False,) * len(parameters), self._first_key)
        if self._resyncs != self._compression.resyncs:
            self._resyncs = self._compression.resyncs
            self._changes.restart(parameters)
            return Due(None, self._first_key)
        if _compat.is_in_backward():
            return nothing
        calls = self._compression.optimizer_calls
        is_in_doubt = self.has_missed_a_gather or calls != self._optimizer_calls
        self.has_missed_a_gather, self._optimizer_calls = False, calls
        is_mid_step, self._mode.is_mid_step = self._mode.is_mid_step, False
        if not self._changes.look(parameters) and is_mid_step and not is_in_doubt:
            return nothing
        return Due(self._changes.moving, self._first_key, omits_frozen=True)

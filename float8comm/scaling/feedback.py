"""Error feedback: what rounding dropped from a gradient is added to the next one.

A residual lies where the rounding happens. That is beside this rank's whole gradient, or with two
levels beside the node's sums of the parts on this rank's rails, which are far fewer.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8comm import _compat, codec
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment
from float8comm.scaling.running_sums import RunningSums

Place = tuple[int, ...] | None  # whose part each row holds; None if it is like the gradient

_PASSES_BEFORE_WARNING = 32


class _Held(NamedTuple):
    values: Tensor  # or their messages, in 8 bits
    place: Place
    version: int | None  # of the parameter, until a step is known to have used the gradient


class Residual:
    """The errors of one reduction.

    The algorithm asks for either form, and leaves its errors there.
    """

    def __init__(self, keys: Sequence[int], numels: Sequence[int], parts: Tensor) -> None:
        self.keys, self.widths, self._parts = keys, numels, parts
        self.earlier: dict[int, tuple[_Held, Tensor]] = {}  # each with its factor
        self.values: Tensor | None = None
        self.place: Place = None

    def new_error_buffer(self) -> Tensor:
        """Returns zeros like the gradient, to which the earlier residual has been added already."""
        return self.beside_sums(None, self.widths)

    def beside_sums(self, place: Place, widths: Sequence[int]) -> Tensor:
        """Returns the earlier residual, with so many columns for each parameter."""
        self.values = self._parts.new_zeros((len(place or self._parts), sum(widths)))
        self.place, self.widths = place, widths
        for key, piece in zip(self.keys, self.values.split(list(widths), 1), strict=True):
            if key in self.earlier:
                _add(piece, *self.earlier.pop(key), place)
        return self.values


class ErrorFeedback:
    """This rank's residuals, by key.

    DDP passes ``running_sums``. A parameter with no ``error_feedback`` then has a residual too, but
    only within a step.
    """

    def __init__(
        self, device: torch.device, params: Sequence[Any], running_sums: RunningSums | None = None
    ) -> None:
        self._device, self._params, self._running_sums = device, params, running_sums
        self._held: dict[int, _Held] = {}
        self._has_seen_a_step = self._has_dropped = False
        self._passes_dropped = 0  # in a row
        # A backward pass with a NaN or Inf is thrown away, so its residuals must be too.
        self._is_finite = torch.ones((), dtype=torch.bool, device=device)
        self._keep = torch.ones((), dtype=torch.float32, device=device)

    def begin(self, keys: Sequence[int], numels: Sequence[int], parts: Tensor) -> Residual:
        """Starts a reduction, and adds the earlier residuals.

        ``parts`` has these parameters' gradients side by side.
        """
        residual = Residual(keys, numels, parts)
        for key, gradient in zip(keys, parts.split(list(numels), 1), strict=True):
            held = self._held.pop(key, None)
            if held is None or (factor := self._factor(key, held, gradient)) is None:
                continue
            if held.values.is_cuda and not _compat.has_own_dispatch(held.values):
                # One that came from a checkpoint was allocated on another stream.
                held.values.record_stream(torch.cuda.current_stream(held.values.device))
            if held.place is None:
                _add(gradient, held, factor, None)
            else:
                residual.earlier[key] = held, factor
        self._watch(parts)
        return residual

    def _factor(self, key: int, held: _Held, term: Tensor) -> Tensor | None:
        """Returns a residual's factor, or ``None`` to drop it.

        A residual counts only if its gradient was used in a step, or is still being added to.
        """
        parameter = self._params[key].parameter()
        is_changed = held.version != _compat.version_of(parameter)
        # A loop that steps by hand shows it only by changing the parameter.
        if held.version is None or (is_changed and not self._has_seen_a_step):
            return self._keep if self._params[key].spec.error_feedback else None
        if self._running_sums is not None:
            share = self._running_sums.share_left(key, term)
            self._has_dropped |= share is None and bool(self._params[key].spec.error_feedback)
            return None if share is None else self._keep * share
        if parameter.grad is None:
            self._has_dropped = True
            return None
        earlier = _compat.local_tensor(parameter.grad)
        if earlier.device != self._keep.device:  # offloaded, and perhaps still on its way
            return None
        return self._keep * earlier.any() if earlier.numel() else self._keep

    def end(self, residual: Residual, out: Tensor) -> None:
        self._watch(out)
        if residual.values is None:
            return
        pieces = residual.values.split(list(residual.widths), 1)
        for key, piece in zip(residual.keys, pieces, strict=True):
            param = self._params[key]
            if (dtype := param.spec.error_feedback) or self._running_sums is not None:
                piece = piece.nan_to_num(0, 0, 0)
                piece = codec.encode(_in_8_bits(piece), piece) if dtype == torch.int8 else piece
                self._held[key] = _Held(
                    piece, residual.place, _compat.version_of(param.parameter())
                )

    def drop(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._held.pop(key, None)

    def _watch(self, tensor: Tensor) -> None:
        if tensor.numel():
            self._is_finite &= torch.stack(tensor.aminmax()).isfinite().all()

    def end_pass(self, unused: Sequence[int]) -> None:
        """Ends a backward pass.

        ``unused`` had no gradient in this pass. Their residuals would grow stale.
        """
        self.drop(unused)
        self._keep.copy_(self._is_finite)
        self._is_finite.fill_(True)
        self._passes_dropped = self._passes_dropped + 1 if self._has_dropped else 0
        self._has_dropped = False
        if self._passes_dropped == _PASSES_BEFORE_WARNING and not self._has_seen_a_step:
            warnings.warn(
                f"error feedback has seen no step in {_PASSES_BEFORE_WARNING} backward passes, so "
                "it has dropped their residuals; step a torch.optim.Optimizer that holds the "
                "model's own parameters, or call CommState.step()",
                stacklevel=2,
            )

    def end_step(self) -> None:
        self._has_seen_a_step = True
        self._held = {
            key: held._replace(version=None)
            for key, held in self._held.items()
            if self._params[key].spec.error_feedback
        }

    def rescale(self, factor: float | Tensor) -> None:
        self._keep *= factor

    def saved(self, names: Sequence[str]) -> tuple[Any, ...]:
        """Returns the residuals as a tuple, which a distributed checkpoint stores whole."""
        residuals = [
            (names[key], held.values.to("cpu", copy=True), *([held.place] if held.place else []))
            for key, held in self._held.items()
            if self._params[key].spec.error_feedback
        ]
        return self._keep.item(), *residuals

    def fits(self, saved: tuple[Any, ...], names: Sequence[str], is_sharded: bool) -> bool:
        """Returns whether they were saved by a group of this size.

        A place is checked when it is used.
        """
        params = dict(zip(names, self._params, strict=True))
        for name, values, *place in saved[1:]:
            if (param := params.get(name)) is None:
                continue
            rows = param.ranks if is_sharded else 1
            like = torch.empty((rows, param.numel // rows), device="meta")
            if max(place[0]) >= param.ranks if place else not _has_shape_of(values, like):
                return False
        return True

    def load(self, saved: tuple[Any, ...], names: Sequence[str]) -> None:
        keep, *residuals = saved or (1.0,)
        keys = {name: key for key, name in enumerate(names)}
        self._held = {
            keys[name]: _Held(values.to(self._device), place[0] if place else None, None)
            for name, values, *place in residuals
            if name in keys
        }
        self._keep.fill_(keep)
        self._is_finite.fill_(True)


def _add(to: Tensor, held: _Held, factor: Tensor, place: Place) -> None:
    values = held.values
    if held.place != place or not _has_shape_of(values, to):
        warnings.warn(
            "error feedback's residuals start from zero: the ranks lie differently on nodes now",
            stacklevel=2,
        )
        return
    if values.dtype == torch.uint8:
        codec.decode(_in_8_bits(to), held.values, values := to.new_empty(to.shape))
    to.addcmul_(values, factor)


def _has_shape_of(values: Tensor, like: Tensor) -> bool:
    width = _in_8_bits(like).nbytes if values.dtype == torch.uint8 else like.size(1)
    return values.shape == (len(like), width)


def _in_8_bits(parts: Tensor) -> Layout:
    return Layout.packed([Segment.compressed(parts.size(1), parts.size(1), 128, torch.int8)])

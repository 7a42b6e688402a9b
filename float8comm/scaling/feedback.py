"""Error feedback: what rounding dropped from a gradient is added to the next one.

A residual lies where the rounding happens. That is beside this rank's whole gradient, or with two
levels beside the node's sums of the parts on this rank's rails, which are far fewer.

[Note: DDP reduces a running sum]
Outside ``no_sync``, DDP reduces all of ``.grad`` after every micro-batch, so the sum so far is
rounded again each time, and the errors would pile up. Each rank therefore keeps what the last
rounding took, and adds it back before the next. The result then has one reduction's error.

The loop may meanwhile have zeroed or clipped the gradient, even through ``.data``, so that residual
is scaled by the share of the gradient's norm that is left. It enters the reduction as part of this
rank's own term. Ranks thus need not agree on it, and a wrong share costs only one rounding.
Subtracting the old sum would instead make replicas drift apart whenever one rank alone changed it.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import finalize, ref

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from float8comm import _compat, codec
from float8comm.codec.layout import Layout
from float8comm.codec.segment import Segment

# The rank that owns each row. It is None where the rows are those of the gradient.
RowOwners = tuple[int, ...] | None

_PASSES_BEFORE_WARNING = 32


class _Stored(NamedTuple):
    """One parameter's residual, between reductions."""

    values: Tensor  # or their messages, in 8 bits
    owners: RowOwners
    version: int | None  # of the parameter, until a step is known to have used the gradient


class Residual:
    """The errors of one reduction. The algorithm asks for a buffer, and leaves them there."""

    def __init__(self, keys: Sequence[int], numels: Sequence[int], parts: Tensor) -> None:
        self.keys, self.widths, self._parts = keys, numels, parts
        self.earlier: dict[int, tuple[_Stored, Tensor]] = {}  # each with its factor
        self.values: Tensor | None = None
        self.owners: RowOwners = None

    def new_buffer(self, owners: RowOwners = None, widths: Sequence[int] = ()) -> Tensor:
        """Returns unwritten memory like the gradient. The earlier residual is in the gradient.

        With ``owners``, it returns the earlier residual of a node's sums, which has so many columns
        for each parameter.
        """
        self.owners, self.widths = owners, widths or self.widths
        allocate = self._parts.new_zeros if owners else self._parts.new_empty
        self.values = allocate((len(owners or self._parts), sum(self.widths)))
        for key, piece in zip(self.keys, self.values.split(list(self.widths), 1), strict=True):
            if key in self.earlier:
                _add(piece, *self.earlier.pop(key), owners)
        return self.values


class RunningSums:
    """Tells how much of an earlier reduction each of a DDP's gradients still holds, by key."""

    def __init__(self, params: Sequence[Any], device: torch.device) -> None:
        self._params, self._device = params, device
        self._last: dict[int, tuple[ref[Any], int]] = {}  # a gradient's memory, and a version
        self._measured, self._hooked = set[int](), set[int]()
        # Each gradient's norm just after its last reduction, and the least that it has had since.
        self._reduced: Sequence[Tensor] = ()
        self._least: Sequence[Tensor] = ()

    def is_adding(self, keys: Sequence[int]) -> bool:
        """Notes a reduction, and returns whether one of its gradients may hold an earlier one."""
        found = False
        for key in keys:
            parameter, last = self._params[key].parameter(), self._last.pop(key, None)
            if parameter.grad is not None:
                memory, version = parameter.grad.untyped_storage(), _compat.version_of(parameter)
                found = found or (last is not None and last[0]() is memory and last[1] == version)
                self._last[key] = ref(memory), version
        return found

    def watch(self, keys: Sequence[int]) -> None:
        """Arranges to look at these gradients just before each backward adds to them."""
        if not self._reduced:
            norms = torch.zeros((2, len(self._params)), dtype=torch.float32, device=self._device)
            self._reduced, self._least = norms[0].unbind(), norms[1].unbind()
        for key in set(keys) - self._hooked:
            hook = unserializable_hook(partial(_before_adding, ref(self), key))
            finalize(self, self._params[key].parameter().register_hook(hook).remove)
            self._hooked.add(key)

    def measure(self, keys: Sequence[int], results: Sequence[Tensor]) -> None:
        places = [norms[key] for norms in (self._reduced, self._least) for key in keys]
        _compat.foreach_copy(places, 2 * _norms(results))
        self._measured.update(keys)

    def look_at(self, key: int) -> None:
        if (gradient := self._params[key].parameter().grad) is None:
            self._last.pop(key, None)
            self._measured.discard(key)
        elif key in self._measured:
            self._least[key].clamp_(max=_norms([gradient.detach()])[0])

    def factors(self, terms: dict[int, Tensor], keep: Tensor) -> dict[int, Tensor]:
        """Returns ``keep`` times the share that is left, for each gradient that was measured.

        A term is all zeros on a rank that has joined, or has not used its parameter.
        """
        if not (keys := [key for key in terms if key in self._measured]):
            return {}
        least, reduced = (torch.stack([n[k] for k in keys]) for n in (self._least, self._reduced))
        is_used = torch.stack(_norms([terms[key] for key in keys])) != 0
        shares = (least / reduced).nan_to_num(0)
        return dict(zip(keys, (shares * is_used * keep).unbind(), strict=True))

    def end_step(self) -> None:
        self._last.clear()
        self._measured.clear()


class ErrorFeedback:
    """This rank's residuals, by key.

    DDP passes ``running_sums``. A parameter with no ``error_feedback`` then has a residual too, but
    only within a step.
    """

    def __init__(
        self, device: torch.device, params: Sequence[Any], running_sums: RunningSums | None = None
    ) -> None:
        self._device, self._params, self._running_sums = device, params, running_sums
        self._stored: dict[int, _Stored] = {}
        self._spans_steps = any(param.spec.error_feedback for param in params)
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
        gradients = dict(zip(keys, parts.split(list(numels), 1), strict=True))
        running = self._running_sums.factors(gradients, self._keep) if self._running_sums else {}
        for key, gradient in gradients.items():
            stored = self._stored.pop(key, None)
            if stored is None or (factor := self._factor(key, stored, running.get(key))) is None:
                continue
            if stored.values.is_cuda and not _compat.has_own_dispatch(stored.values):
                # One that came from a checkpoint was allocated on another stream.
                stored.values.record_stream(torch.cuda.current_stream(stored.values.device))
            if stored.owners is None:
                _add(gradient, stored, factor, None)
            else:
                residual.earlier[key] = stored, factor
        self._watch(parts)
        return residual

    def _factor(self, key: int, stored: _Stored, running: Tensor | None) -> Tensor | None:
        """Returns a residual's factor, or ``None`` to drop it.

        A residual counts only if its gradient was used in a step, or is still being added to.
        ``running`` is its factor as a part of DDP's running sum.
        """
        parameter = self._params[key].parameter()
        is_changed = stored.version != _compat.version_of(parameter)
        # A loop that steps by hand shows it only by changing the parameter.
        if stored.version is None or (is_changed and not self._has_seen_a_step):
            return self._keep if self._params[key].spec.error_feedback else None
        if self._running_sums is not None:
            self._has_dropped |= running is None and bool(self._params[key].spec.error_feedback)
            return running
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
        pieces = residual.values.nan_to_num_(0, 0, 0).split(list(residual.widths), 1)
        is_mixed = len({self._params[key].spec.error_feedback for key in residual.keys}) > 1
        for key, piece in zip(residual.keys, pieces, strict=True):
            param = self._params[key]
            if (dtype := param.spec.error_feedback) or self._running_sums is not None:
                if dtype == torch.int8:
                    piece = codec.encode(_in_8_bits(piece), piece)
                elif is_mixed:  # a view would keep its neighbours' memory
                    piece = piece.clone()
                self._stored[key] = _Stored(
                    piece, residual.owners, _compat.version_of(param.parameter())
                )

    def drop(self, keys: Sequence[int]) -> None:
        for key in keys:
            self._stored.pop(key, None)

    def _watch(self, tensor: Tensor) -> None:
        # A running sum needs no watch, since no share is left of a norm that is not finite.
        if self._spans_steps and tensor.numel():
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
        self._stored = {
            key: stored._replace(version=None)
            for key, stored in self._stored.items()
            if self._params[key].spec.error_feedback
        }

    def rescale(self, factor: float | Tensor) -> None:
        self._keep *= factor

    def saved(self, names: Sequence[str]) -> tuple[Any, ...]:
        """Returns the residuals as a tuple, which a distributed checkpoint stores whole."""
        residuals = [
            (
                names[key],
                stored.values.to("cpu", copy=True),
                *([stored.owners] if stored.owners else []),
            )
            for key, stored in self._stored.items()
            if self._params[key].spec.error_feedback
        ]
        return self._keep.item(), *residuals

    def fits(self, saved: tuple[Any, ...], names: Sequence[str], is_sharded: bool) -> bool:
        """Returns whether a group of this size saved them. Their owners are checked at use."""
        params = dict(zip(names, self._params, strict=True))
        for name, values, *owners in saved[1:]:
            if (param := params.get(name)) is None:
                continue
            rows = param.ranks if is_sharded else 1
            like = torch.empty((rows, param.numel // rows), device="meta")
            if max(owners[0]) >= param.ranks if owners else not _has_shape_of(values, like):
                return False
        return True

    def load(self, saved: tuple[Any, ...], names: Sequence[str]) -> None:
        keep, *residuals = saved or (1.0,)
        keys = {name: key for key, name in enumerate(names)}
        self._stored = {
            keys[name]: _Stored(values.to(self._device), owners[0] if owners else None, None)
            for name, values, *owners in residuals
            if name in keys
        }
        self._keep.fill_(keep)
        self._is_finite.fill_(True)


def _add(to: Tensor, stored: _Stored, factor: Tensor, owners: RowOwners) -> None:
    values = stored.values
    if stored.owners != owners or not _has_shape_of(values, to):
        warnings.warn(
            "error feedback's residuals start from zero: the ranks lie differently on nodes now",
            stacklevel=2,
        )
        return
    if values.dtype == torch.uint8:
        codec.decode(_in_8_bits(to), stored.values, values := to.new_empty(to.shape))
    to.addcmul_(values, factor)


def _has_shape_of(values: Tensor, like: Tensor) -> bool:
    width = _in_8_bits(like).nbytes if values.dtype == torch.uint8 else like.size(1)
    return values.shape == (len(like), width)


def _in_8_bits(parts: Tensor) -> Layout:
    return Layout.packed([Segment.compressed(parts.size(1), parts.size(1), 128, torch.int8)])


def _before_adding(owner: "ref[RunningSums]", key: int, _: Tensor) -> None:
    if (running_sums := owner()) is not None:
        running_sums.look_at(key)


def _norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns sums of magnitudes, which overflow and underflow later than sums of squares."""
    # A CPU's own 1-norm is not vectorised, and is several times slower. In fp16 the sum overflows.
    if tensors[0].is_cpu and tensors[0].dtype != torch.float16:
        return [tensor.abs().sum().float() for tensor in tensors]
    return list(_compat.norm_of_each(list(tensors), 1, torch.float32))

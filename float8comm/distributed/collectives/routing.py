"""The one path from a drop-in call to the form of its collective that will run."""

from typing import Any

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from float8comm import _compat, hardware, switch
from float8comm.distributed.collectives import traced
from float8comm.distributed.collectives.arguments import member_group
from float8comm.distributed.collectives.forms import Collective
from float8comm.distributed.transport.agreement import check_same, is_debugging
from float8comm.format import WireFormat, check_format


@_compat.compiled_only_inline
def route(
    collective: type[Collective],
    group: dist.ProcessGroup | None,
    async_op: bool,
    format: WireFormat | None,
    *operands: Any,
    **options: Any,
) -> dist.Work | None:
    """Runs a collective's traced, exact or compressed form.

    ``options`` are the arguments that must be the same on every rank.
    """
    if is_dynamo_compiling():
        op = options.get("op", dist.ReduceOp.SUM)
        if not (collective.can_be_traced and traced.fits_in_graph(group, async_op, op)):
            return traced.outside_graph(
                route, collective, group, async_op, format, *operands, **options
            )
        collective.traced(group, format, *operands, **options)
        return None
    check_format("format", format)
    if (group := member_group(group)) is None:
        return None
    if is_debugging():
        check_same(group, "call", _facts(collective, format, operands, options))
    if format is None or switch.state.is_off:
        return collective.exact(group, async_op, *operands, **options)
    return collective.compressed(group, async_op, format, *operands, **options)


def _facts(
    collective: type[Collective],
    format: WireFormat | None,
    operands: tuple[Any, ...],
    options: dict[str, Any],
) -> dict[str, object]:
    """Returns what ``FLOAT8COMM_DEBUG`` compares between ranks."""
    part = operands[collective.part_index]
    format = hardware.resolved(format, getattr(part, "device", hardware.likely_device()))
    facts = {"the call": collective.name, "format": format, "dtype": getattr(part, "dtype", None)}
    facts |= options
    if "op" in options:
        facts["op"] = _compat.reduce_op_name(options["op"])
    if collective.has_equal_parts:
        facts["shape"] = tuple(getattr(part, "shape", ()))
    return facts

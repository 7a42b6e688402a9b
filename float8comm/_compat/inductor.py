"""Makes Inductor run some operators between its CUDA graphs, as under ``mode="reduce-overhead"``.

Inside one, the kernels' cached tables would land in the graph's private pool, and a replay would
take no notice of ``disabled()`` or of a context. A tag that Inductor read through ``with_effects``,
and that could be given to another library's operator, would replace this file.
"""

from typing import Any

import torch
from torch._inductor import utils


def run_between_cuda_graphs(namespace: str) -> None:
    """From now on treats these operators as ``cudagraph_unsafe``."""
    stock = utils.is_cudagraph_unsafe_fx_node

    def is_unsafe(node: torch.fx.Node) -> bool:
        is_ordered = node.target is torch.ops.higher_order.with_effects
        op = node.args[1] if is_ordered else node.target
        return stock(node) or getattr(op, "namespace", None) == namespace

    utils.is_cudagraph_unsafe_fx_node = is_unsafe  # type: ignore[assignment]


def run_collectives_between_cuda_graphs() -> None:
    """Does that for PyTorch's own collectives, and caches such graphs apart from stock's.

    It holds for exact ones too, since one compiled graph may serve both a policy that has a format
    and a reference model that has none.
    """
    if not torch.cuda.is_available():
        return
    from torch._inductor.codecache import FxGraphHashDetails  # which is slow to import

    for namespace in "_c10d_functional", "_dtensor":
        run_between_cuda_graphs(namespace)
    stock = FxGraphHashDetails.__init__

    def describe(details: Any, *args: Any, **kwargs: Any) -> None:
        stock(details, *args, **kwargs)
        details.cache_key_tag += " float8comm"

    FxGraphHashDetails.__init__ = describe  # type: ignore[method-assign,assignment]

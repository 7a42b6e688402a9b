"""Recognises the frameworks whose data parallelism is their own, without importing any."""

import traceback
from collections.abc import Collection

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from float8comm import _compat

_OWN_DATA_PARALLELISM = (
    "{} sends this model's gradients and parameters itself, and quantize_ does not compress them; "
    'for that, choose a recipe such as "fp8", and use {}'
)
# By the Python modules that define a framework's wrappers: its name, and what to use instead.
_WRAPPERS = {
    ("megatron.core.distributed.", "megatron_fsdp."): (
        "Megatron's data parallelism",
        "its TorchFullyShardedDataParallel, with a filter_fn that picks Megatron's linear layers",
    ),
    ("deepspeed.runtime.engine",): (
        "DeepSpeed's engine",
        "fully_shard or DistributedDataParallel instead",
    ),
    ("colossalai.interface.model", "colossalai.zero.gemini.gemini_ddp"): (
        "ColossalAI's plugin",
        "its TorchDDPPlugin",
    ),
}
_SHARDED_EMBEDDINGS = (
    "TorchRec sends this model's sharded embeddings itself, and quantize_ does not compress them; "
    "for that, give its sharders a qcomm_codecs_registry"
)


def traffic_out_of_reach(modules: Collection[nn.Module]) -> str | None:
    """Returns a warning if a framework sends some of this model's traffic. Call it in a forward.

    A module does not know its parent, and some wrappers leave nothing on it. So a wrapper is found
    by its code, which is either running or belongs to one of the modules.
    """
    parts = {part for module in modules for part in module.modules()}
    # Each of TorchRec's sharded modules has this dictionary. Its dense layers are under DDP.
    if any(getattr(part, "qcomm_codecs_registry", None) == {} for part in parts):
        return _SHARDED_EMBEDDINGS
    sources = {frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None)}
    sources |= {base.__module__ for kind in set(map(type, parts)) for base in kind.__mro__}
    if DistributedDataParallel.__module__ in sources or any(map(_compat.is_managed_by_fsdp, parts)):
        return None  # the wrapper leaves the work to PyTorch
    for prefixes, words in _WRAPPERS.items():
        if any(source.startswith(prefixes) for source in sources):
            return _OWN_DATA_PARALLELISM.format(*words)
    return None

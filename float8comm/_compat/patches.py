"""Every override that float8comm makes of PyTorch or another library, and the means to make one.

Each entry starts with the function that makes it. ``test/test_patches.py`` checks this list.

Process-wide, until the last user is freed or dequantized:

- ``watch_unshards``: ``FSDPParamGroup.unshard``, while a model is quantized. FSDP2 calls no hook on
  a module before it gathers, which is when a new config must be in place.
- ``record_reductions``: FSDP2's ``foreach_reduce``, while a group has our comm for gradients. A
  comm is not told which parameters its buffer holds.
- ``watch_ddps``: DDP's forward, joined step and registration of a hook, and ``replicate()``'s
  start, while a model is quantized or a ``DDPHookState`` compresses. It has the same reason, and a
  comm hook is not told its DDP.
- ``_watch_registrations``: a hook on the registration of submodules, while a model is quantized. It
  sees the model being wrapped or exported, or a layer being replaced.
- ``_watch_optimizers``: hooks around every optimiser's step, while a model has state that follows
  steps. A model is never shown its optimiser.

Process-wide, from first need on, since they cannot be removed safely. They pass other calls on:

- ``intercept``: c10d's collectives, from the first ``compress_collectives`` or
  ``activation_format``. A process group cannot be wrapped for all who hold it.
- ``watch_coalescing``: the start and end of a process group's coalescing, from then too. A backend
  cannot be asked whether it is holding calls back.
- ``redirect_traced_calls``: Dynamo's rewrite of the in-place collectives, from then too. A graph
  does not show that a call was in place, or that it writes to a parameter.
- ``before_barriers``: c10d's barrier, from the first asynchronous call, which it must wait for.
- ``_guard_data_assignment``: the check in ``tensor.data = other``, from the first
  ``Float8CommTensor``. PyTorch would give a plain tensor a null pointer.
- ``_dequantize_before_dropout``: the dropout operators, from then too. They return an empty tensor
  before any subclass sees the call.
- ``run_between_cuda_graphs``: Inductor's test for operators that a CUDA graph cannot hold, from our
  import on. It does not read their tag through ``with_effects``.
- ``_trace_own_method``: Dynamo's entry for ``dequantize``, from then too. Under a default device it
  would call ``Tensor``'s in place of a subclass's.
- ``run_collectives_between_cuda_graphs``: Inductor's cache key, from the first interception on a
  machine with a GPU. A graph that stock PyTorch has cached holds its collectives.

On one object:

- ``observe``: three methods of an FSDP2 group, while its model is quantized. FSDP2 has no hook
  for when a forward or a backward has its weights.
- ``change_form``, ``ParamWithHooks``: the class of an FSDP2 parameter, while its weight stays in
  FP8. FSDP2's extension hooks would need a tensor subclass.
- ``AllReduceRedirect``: the group of HSDP's all-reduce, while that is compressed. Before 2.16 it
  has no comm.
- ``Attachment``: a module's ``extra_repr`` and ``__prepare_scriptable__``, until ``dequantize_``.
  Neither printing nor scripting has a hook.
- ``after_load``: a module's ``__setstate__``, while it is being copied or loaded.
- ``add_call_hooks``: the ``compile`` of a block whose forward is PyTorch's own, while its
  activations are compressed. The compiler would trace such a block's hooks.
- ``after_recomputing``: the function of a reentrant checkpoint's node, inside a block or an
  excluded module. No hook sees the graph that its backward makes.
- ``surround``: a module's ``forward``, while ``compress_collectives`` excludes it. Code that was
  compiled earlier looks for no new hooks.

Of other libraries:

- ``_import_with_known_keys``: ``triton.autotune``, while torchao's prototypes are imported for
  torchtitan. They name an argument that their kernel lacks.
- ``_around_model``: torchtitan's ``PipelineStage``, while it builds its model. It has no option
  for the class.
- ``with_optimizer_state``, ``_track_steps``: four methods of a transformers ``Trainer`` that was
  given to ``enable``. Its callbacks cannot surround a step, add to a log, or find a checkpoint.
- ``replace_weight_transfer``: the transfer engine of a TRL trainer that was given to
  ``sync_to_vllm``. TRL has no option for it.
- ``before_local_sgd``: torchft's ``LocalSGD.sync``, once ``compress_collectives`` has named one of
  its groups. Its manager would swallow an error from the collective itself, and train on unsynced.

Only in a process that ``python -m float8comm run`` or ``compare`` has started, and until it ends:

- ``execute``: ``sys.argv`` and the contents of ``__main__``, which become the script's.
- ``after_import``: the loading of three trainers' modules. Importing them before the script does
  would be slow, and would come before the variables that it sets.
- ``Compressor``: transformers' ``Trainer.train``, Lightning's ``ModelParallelStrategy.setup`` and
  torchtitan's ``Trainer.Config.build``. Each gets the line that the script lacks.
- ``_Worker``: c10d's ``rendezvous``, which has no option for a prefix of its keys, and hooks around
  every optimiser's step, to time it.
"""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, TypeVar
from weakref import finalize, ref

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy, skip_code
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._inductor import utils as inductor_utils

Undo = Callable[[], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Token:
    pass


def while_held(install: Callable[[], Iterable[Undo]]) -> Callable[[], object]:
    """Returns a function that gives a token. What ``install`` did lasts as long as the token."""
    current: Callable[[], _Token | None] = lambda: None  # noqa: E731

    def hold() -> object:
        nonlocal current
        if (token := current()) is None:
            current = ref(token := _Token())
            for undo in install():
                finalize(token, undo)
        return token

    return hold


def override(owner: object, name: str, function: Callable[..., Any]) -> Undo:
    """Replaces a function of a class or a Python module. Undoing that spares a later override."""
    stock = vars(owner).get(name)
    setattr(owner, name, function)

    def undo() -> None:
        if vars(owner).get(name) is function:
            setattr(owner, name, stock) if stock else delattr(owner, name)

    return undo


def call_before(
    kind: type, name: str, callback: Callable[..., None], *, is_traced: Callable[[Any], bool]
) -> Undo:
    """Calls back eagerly with a method's arguments, except where the compiler must trace it."""
    stock, eager = getattr(kind, name), torch.compiler.disable(callback)

    @wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and is_traced(self)):
            eager(self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    skip_code(method.__code__)  # so that the compiler starts no graph where stock starts none
    return override(kind, name, method)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back with a package's module once it has been imported, which may be now or never."""

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            spec: Any = PathFinder.find_spec(name, path) if wanted == name else None
            if spec is not None:
                stock = spec.loader.exec_module

                def exec_module(module: ModuleType) -> None:
                    stock(module)
                    callback(module)

                spec.loader.exec_module = exec_module
            return spec

    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())


def compiled_only_inline(function: _Function) -> _Function:
    """Lets the compiler trace a function into its caller's graph, but start no graph inside it.

    A function with many callers would otherwise reach the limit on recompilations.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


class WeakMethod:
    """A bound method that makes no reference cycle, and follows its object into copies."""

    def __init__(self, function: Callable[..., Any], owner: object) -> None:
        self._function = function
        self._owner = (lambda: None) if owner is None else ref(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return WeakMethod, (self._function, self._owner())


class OnCopy:
    """Among a module's attributes, calls back with each deep copy or unpickled one, once whole."""

    def __init__(self, module: object, callback: Callable[[Any], None]) -> None:
        self._module, self._callback = ref(module), callback

    def __reduce__(self) -> Any:
        kind = type(module := self._module())
        # A class that copies itself may need its attributes first, and so would recurse for ever.
        copies_itself = hasattr(kind, "__deepcopy__") or any(
            getattr(kind, name) is not getattr(object, name)
            for name in ("__reduce__", "__reduce_ex__")
        )
        return after_load, (None if copies_itself else module, self._callback)


def after_load(module: Any, callback: Callable[[Any], None]) -> None:
    """Calls back once a module that is being loaded has its state. Pickles name this function."""
    if module is None:
        return
    load = module.__setstate__  # which may be an earlier caller's

    def set_state(state: Any) -> None:
        vars(module).pop("__setstate__", None)
        load(state)
        callback(module)

    vars(module)["__setstate__"] = set_state


def run_between_cuda_graphs(namespace: str) -> None:
    """Makes Inductor run these operators between its CUDA graphs, as in ``"reduce-overhead"``.

    Inside one, the kernels' cached tables would land in the graph's private pool, and a replay
    would take no notice of ``disabled()`` or of a context.
    """
    stock = inductor_utils.is_cudagraph_unsafe_fx_node

    def is_unsafe(node: torch.fx.Node) -> bool:
        is_ordered = node.target is torch.ops.higher_order.with_effects
        op = node.args[1] if is_ordered else node.target
        return stock(node) or getattr(op, "namespace", None) == namespace

    override(inductor_utils, "is_cudagraph_unsafe_fx_node", is_unsafe)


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

    override(FxGraphHashDetails, "__init__", describe)

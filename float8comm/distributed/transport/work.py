"""The ``Work`` of a call in the background: on a thread, on a stream, or yet to start."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from float8comm import _compat, hardware

Job = Callable[[], object]

_POLL_SECONDS = 1e-3  # as in PyTorch's NCCL works

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class ThreadWork(dist.Work):
    """A job for another thread to ``run``."""

    def __init__(self, job: Job, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._job: Job | None = job
        self._outputs = list(outputs)
        self._inference_mode = torch.is_inference_mode_enabled()
        self._error: Exception | None = None
        self._runner: threading.Thread | None = None
        self._done = threading.Event()
        self._future: torch.futures.Future[list[Tensor]] = torch.futures.Future()

    def run(self) -> None:
        assert self._job is not None
        try:
            with torch.inference_mode(self._inference_mode), torch.no_grad():
                self._job()
        except Exception as error:
            self._error = error
        self._job, self._runner = None, threading.current_thread()
        if self._error is None:
            self._future.set_result(self._outputs)
        else:
            self._future.set_exception(self._error)  # type: ignore[arg-type]
        self._done.set()  # last, as on gloo: after `wait`, every future and callback has finished

    def wait(self, timeout: timedelta | None = None) -> bool:
        is_callback = self._runner is threading.current_thread()
        if not (is_callback or self._done.wait(timeout.total_seconds() if timeout else None)):
            raise RuntimeError(f"float8comm operation timed out after {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # `set_exception` stores the error as a value, which C++ would read as tensors and crash.
        # A callback that raises gives its future an error that both languages see.
        return self._future.then(torch.futures.Future.value)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs


class StreamWork(dist.Work):
    """A job that has just been enqueued on a stream.

    [Note: lifetimes of a job's tensors]
    The allocator hands a freed tensor's memory straight back to the stream that allocated it, which
    may be ahead of the side stream. ``record_stream`` prevents that, but it keeps the memory out of
    use until the GPU catches up with the host, or until a graph's capture ends. So the work holds
    its tensors until ``wait()`` has put the caller's stream behind the job, as PyTorch's NCCL works
    do. It records them only if that stream may never wait: when the work is dropped, read through
    its future, or waited for on another stream.

    A time-out works as it does for those works. It blocks the host, and counts from the call. When
    it passes, ``group`` is aborted, or its kernels would wait for a lost peer forever.
    """

    def __init__(
        self,
        stream: torch.Stream,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self._group, self._error = group and weakref.ref(group), ""
        self._outputs, self._held, self._stream = list(outputs), (*inputs, *outputs), stream
        self._callers_stream = torch.accelerator.current_stream(stream.device)
        self._event, self._enqueued_at = stream.record_event(), time.monotonic()

    def __del__(self) -> None:
        self._record_held()

    def _record_held(self) -> None:
        held, self._held = self._held, ()
        for tensor in held:
            tensor.record_stream(self._stream)

    def wait(self, timeout: timedelta | None = None) -> bool:
        current = torch.accelerator.current_stream(self._stream.device)
        current.wait_event(self._event)
        if current == self._callers_stream:
            self._held = ()
        else:
            self._record_held()
        group = self._group() if self._group else None
        if group is not None and not timeout and _compat.has_blocking_wait():
            timeout = None if hardware.is_capturing(current.device) else _compat.timeout_of(group)
        while timeout and not self._error and not self._event.query():
            if time.monotonic() - self._enqueued_at < timeout.total_seconds():
                time.sleep(_POLL_SECONDS)
                continue
            self._error = f"float8comm operation timed out after {timeout}"
            if group is not None:
                group.abort()
        if self._error:
            raise dist.DistBackendError(self._error)
        return True

    def is_completed(self) -> bool:
        return self._event.query()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self._record_held()
        future: torch.futures.Future[list[Tensor]]
        future = torch.futures.Future(devices=[self._stream.device])
        with self._stream:  # the future's consumers wait for the stream that sets it
            future.set_result(self._outputs)
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs


class DeferredWork(_compat.WorkWithSource):
    """Transfers that are all posted, and a job that waits for them and decodes.

    The job posts nothing, so it can run whenever it is first needed. On a shared stream or worker
    it would hold up later transfers that its peer may be waiting for. It is given the time-out of
    the ``wait`` that starts it on a CPU, which may be longer than the group's.
    """

    def __init__(
        self,
        job: Callable[[timedelta | None], object],
        outputs: Sequence[Tensor],
        transfers: Sequence[dist.Work] = (),
        source: Callable[[], int] | None = None,
    ) -> None:
        super().__init__()
        self._job, self._outputs, self._transfers = job, list(outputs), transfers
        self._on_gpu = has_streams(outputs[0])
        self._started: dist.Work | None = None
        self._source = source

    def source_rank(self) -> int:
        """Returns the sender's rank in the group, for a receive that has finished."""
        if self._source is None:
            raise RuntimeError("only a receive has a source rank")
        return self._source()

    def start(self, timeout: timedelta | None = None, *, here: bool = False) -> dist.Work:
        job = partial(self._job, timeout)
        if self._started is None and self._on_gpu:
            # A new stream would come from a small pool, and might be another communicator's.
            stream = torch.accelerator.current_stream(self._outputs[0].device)
            job()
            self._started = StreamWork(stream, [], self._outputs)
        elif self._started is None:
            self._started = work = ThreadWork(job, self._outputs)
            if here:
                work.run()
            else:
                start_thread(work.run)
        return self._started

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._on_gpu:
            return self.start(timeout, here=not timeout).wait(timeout)  # type: ignore[arg-type]
        # Only the transfers are timed. The decoding follows whatever else is on the current stream.
        for work in self._transfers if timeout else ():
            work.wait(timeout)  # type: ignore[arg-type]
        return self.start().wait()

    def is_completed(self) -> bool:
        if self._on_gpu and not all(work.is_completed() for work in self._transfers):
            return False  # starting now would make the current stream wait for them
        return self.start().is_completed()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        return self.start().get_future()

    def result(self) -> list[Tensor]:
        return self.start(here=True).result()


class JoinedWork(dist.Work):
    """Joins works that were started one by one, for a ``c10d`` operator to return."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def boxed_for(self, returns_to_python: bool) -> Any:
        """Boxes it, and keeps it alive on its way to Python, at most until it is waited for."""
        if returns_to_python:
            _last_returned[threading.get_ident()] = self
        return _compat.boxed_work(self, is_kept_alive=returns_to_python)

    def wait(self, timeout: timedelta | None = None) -> bool:
        is_done = all([work.wait(timeout or timedelta()) for work in self._works])  # noqa: C419
        if _last_returned.get(thread := threading.get_ident()) is self:
            del _last_returned[thread]
        return is_done

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        *others, last = (work.get_future() for work in self._works)
        if not others:
            return last
        # On the last one's, which is ours and ends last, so that it knows the tensors' device.
        return last.then(lambda _: [out for future in (*others, last) for out in future.wait()])

    def result(self) -> list[Tensor]:
        return [out for work in self._works for out in work.result()]


_last_returned: dict[int, JoinedWork] = {}  # by thread


class Worker:
    """Runs a group's jobs in order. Its thread lives only while there are some."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[ThreadWork] = deque()  # the first is running
        self._thread: threading.Thread | None = None

    @property
    def is_idle(self) -> bool:
        return self._thread is None

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, work: ThreadWork) -> None:
        if self.is_current_thread:
            raise RuntimeError(
                "a float8comm collective cannot start from the callback of another on its group: "
                "ranks would disagree on the order. Start it from the thread that waits."
            )
        with self._lock:
            self._queue.append(work)
            if self.is_idle:
                self._thread = start_thread(self._drain)

    def last_unfinished(self) -> dist.Work | None:
        with self._lock:
            # A finished job may still be listed, and its error must not be raised a second time.
            is_done = self.is_idle or self.is_current_thread or self._queue[-1].is_completed()
            return None if is_done else self._queue[-1]

    def join(self) -> None:
        if thread := self._thread:
            thread.join()

    def _drain(self) -> None:
        with self._lock:  # which `submit` holds until it has named this thread
            work = self._queue[0]
        while True:
            work.run()
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    self._thread = None
                    return
                work = self._queue[0]


def start_thread(target: Job) -> threading.Thread:
    # A daemon, so that a rank that fails can exit while a collective is waiting on its peers.
    thread = threading.Thread(target=target, name="float8comm", daemon=True)
    _threads.add(thread)
    thread.start()
    return thread


@atexit.register
def _let_threads_finish() -> None:
    # A thread that is cut off on its way out of PyTorch's C++ aborts the process.
    for thread in list(_threads):
        thread.join(timeout=1)


def has_streams(tensor: Tensor) -> bool:
    return tensor.device.type != "cpu" and not _compat.has_own_dispatch(tensor)


def finished(outputs: Sequence[Tensor]) -> dist.Work:
    work = ThreadWork(lambda: None, outputs)
    work.run()
    return work

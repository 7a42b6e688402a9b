"""Makes one of a call's writes, renames and deletes go wrong, so that a test can try each."""

import builtins
import errno
import io
import os
import signal
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch
from fsspec.implementations.local import LocalFileOpener

# An error hits one step, and an outage all from there on. With a lost reply, the step takes effect.
KINDS = "error", "outage", "lost reply", "kill"
STEPS = [
    *((os, name) for name in ("mkdir", "replace", "link", "fsync", "remove", "unlink", "rmdir")),
    (LocalFileOpener, "write"),
    (LocalFileOpener, "close"),
    (builtins, "open"),
    (io, "open"),
]


class Outcome(NamedTuple):
    was_reached: bool
    error: Exception | None = None


def outcome_of(call, fault, step):
    """``fault`` is one of ``KINDS``, or a function to run just before that step."""
    if fault == "kill":
        return _in_a_fork(call, step)
    count = 0

    def faulty(name, real):
        def run(*args, **kwargs):
            nonlocal count
            if not _changes_a_file(name, args, kwargs):
                return real(*args, **kwargs)
            count += 1
            if count == step + 1 or (count > step and fault == "outage"):
                if callable(fault):
                    fault()
                    return real(*args, **kwargs)
                if fault == "lost reply":
                    real(*args, **kwargs)
                raise OSError(errno.EIO, "Input/output error")
            return real(*args, **kwargs)

        return run

    with ExitStack() as stack:
        for owner, name in STEPS:
            stack.enter_context(mock.patch.object(owner, name, faulty(name, getattr(owner, name))))
        try:
            call()
        except Exception as error:
            if count <= step:
                raise
            return Outcome(True, error)
    return Outcome(count > step)


def _changes_a_file(name, args, kwargs):
    if name == "open":
        return "w" in (args[1] if len(args) > 1 else kwargs.get("mode", "r"))
    return name != "close" or "w" in args[0].mode


def _in_a_fork(call, step):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
            torch.set_num_threads(1)  # the parent's threads are not here
            outcome_of(call, lambda: os.kill(os.getpid(), signal.SIGKILL), step)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    return Outcome(was_reached=status != 0)

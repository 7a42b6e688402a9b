"""Two nodes on one machine: a network namespace each, joined by a link of a chosen speed.

The namespaces have no names. They last as long as the processes that hold them, which end when
their input closes, so the kernel cleans up however the benchmark exits.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

INTERFACE = "link0"
_CLONE_NEWNET = 0x40000000


@contextmanager
def two_nodes(gbit: float) -> Iterator[list[int]]:
    """Yields a process in each node, for ``enter``. Each direction carries ``gbit`` Gbit/s."""
    if sys.platform != "linux" or os.geteuid() != 0:
        sys.exit("limiting a link needs root on Linux, to make network namespaces; use sudo")
    if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter") if not shutil.which(tool)]:
        sys.exit(f"limiting a link needs {', '.join(missing)}; install iproute2 and util-linux")
    with ExitStack() as holders:
        nodes = [holders.enter_context(_hold_namespace()).pid for _ in range(2)]
        _run(nodes[0], f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {nodes[1]}")
        burst = max(int(gbit * 1e9 / 8 / 2000), 1 << 17)  # half a millisecond, or two TCP bursts
        for index, node in enumerate(nodes):
            _run(node, f"ip address add 10.0.0.{index + 1}/24 dev {INTERFACE}")
            _run(node, f"ip link set {INTERFACE} mtu 9000 up")
            _run(node, "ip link set lo up")
            shape = f"rate {gbit * 1000:.0f}mbit burst {burst} limit {64 << 20}"
            _run(node, f"tc qdisc add dev {INTERFACE} root tbf {shape}")
        yield nodes


def _hold_namespace() -> subprocess.Popen[bytes]:
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes)
    if not holder.stdout.readline():
        sys.exit(f"cannot make a network namespace: {holder.communicate()[1].decode().strip()}")
    return holder


def _run(node: int, command: str) -> None:
    inside = ["nsenter", "--net", "--target", str(node), *command.split()]
    if (done := subprocess.run(inside, capture_output=True, text=True)).returncode:
        sys.exit(f"cannot limit the link: `{command}` said: {done.stderr.strip()}")


def enter(node: int) -> None:
    """Moves this thread, and those that it starts, into a node."""
    with open(f"/proc/{node}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter the network namespace")


def bytes_out() -> int:
    """All that has left this node, as the kernel counts it, headers included."""
    counters = Path("/proc/thread-self/net/dev").read_text().split(f"{INTERFACE}:")[1]
    return int(counters.split()[8])

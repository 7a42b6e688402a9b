"""DiLoCo under torchft, with 4-bit outer steps. A replica can be killed, and started again.

    pip install torchft 'opentelemetry-sdk<1.40'
    torchft_lighthouse --bind 127.0.0.1:29510 --min_replicas 2 &
    python examples/diloco.py --replica 0 & python examples/diloco.py --replica 1

With --min_replicas 1, one replica trains on while the other is away.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
import trainer
from llama import Llama
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport
from torchft.local_sgd import DiLoCo

import float8comm
from float8comm import NVFP4, WireFormat
from float8comm.distributed import compress_collectives
from float8comm.tracking import Traffic

INNER_STEPS = 10
TIMEOUT = timedelta(seconds=30)


def train(
    replica: int, lighthouse: str, host: str, text: str, steps: int, format: WireFormat | None
) -> tuple[Llama, float, Traffic]:
    """Returns the model after so many outer steps, its held-out loss, and what was sent."""
    torch.manual_seed(0)
    model = Llama()
    inner = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95))
    outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.5, nesterov=True)

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["inner"])

    # A replica of several ranks would use torchrun's store, and give each rank its own group.
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupGloo(TIMEOUT)  # or torchft's ProcessGroupNCCL
    manager = Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "inner": inner.state_dict()},
        min_replica_size=1,
        use_async_quorum=False,
        timeout=TIMEOUT,
        quorum_timeout=10 * TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        hostname=host,
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{replica}",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        init_sync=False,  # every replica starts from the same seed
    )

    tokens = trainer.bytes_of(text)
    windows = tokens[: len(tokens) * 9 // 10].unfold(0, 65, 1)
    held_out = tokens[len(tokens) * 9 // 10 :].unfold(0, 65, 65)[:256]
    run, generator = trainer.run_of(model, replica), torch.Generator().manual_seed(replica)
    with (
        DiLoCo(manager, [model], inner, outer, sync_every=INNER_STEPS),
        compress_collectives(group, format=format, min_bytes=0),
        float8comm.track() as traffic,
    ):
        while (step := manager.current_step()) < steps:
            inner.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
            rows = windows[torch.randint(len(windows), (8,), generator=generator)]
            inner.zero_grad()
            loss = run.loss(rows[:, :-1], rows[:, 1:])
            inner.step()
            if manager.current_step() > step:
                members = manager.num_participants()
                print(f"outer step {manager.current_step()}  replicas {members}  loss {loss:.3f}")
    manager.shutdown()
    with torch.no_grad():
        return model, run.loss(held_out[:, :-1], held_out[:, 1:]).item(), traffic


if __name__ == "__main__":
    parser = trainer.options(__doc__, steps=30)
    parser.add_argument("--replica", type=int, required=True)
    parser.add_argument("--lighthouse", default="http://127.0.0.1:29510")
    parser.add_argument("--host", default="127.0.0.1", help="where the others reach this replica")
    parser.add_argument("--exact", action="store_true", help="send the outer steps in fp32")
    args = parser.parse_args()
    text, format = trainer.read_text(args.text), None if args.exact else NVFP4
    _, loss, traffic = train(args.replica, args.lighthouse, args.host, text, args.steps, format)
    print(f"held-out loss {loss:.4f}\n{traffic}")

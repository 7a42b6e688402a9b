"""A training script for ``run`` and ``compare``. It knows nothing of float8comm unless asked."""

import argparse
import atexit
import hashlib
import json
import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("wrappers", nargs="+", choices=["fsdp2", "ddp"], help="a model for each")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--loop", choices=["accumulate", "scaler", "fused", "pipeline"])
parser.add_argument("--line", help="the recipe of its own quantize_")
parser.add_argument("--hook", action="store_true", help="gives DDP a comm hook")
parser.add_argument("--frozen", action="store_true", help="adds a sharded teacher")
parser.add_argument("--no-fp8", action="store_true", help="as on an A100")
parser.add_argument("--fault", help="what the last rank runs before its third step")
parser.add_argument("--folder", type=Path, help="for its process ids, and what it saves")
parser.add_argument("--report", action="store_true", help="prints each model's bytes and bits")
args = parser.parse_args()


def new_model(wrapper, mesh):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(args.width, args.width), nn.Tanh()) for _ in range(4)]
    model = nn.Sequential(*blocks).to(device)
    if args.line:
        from float8comm import quantize_

        quantize_(model, args.line)
    if wrapper == "fsdp2":
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
        return model
    model = DistributedDataParallel(model, process_group=mesh.get_group())
    if args.hook:
        with torch.no_grad():
            model(torch.zeros(1, args.width, device=device))
        model.register_comm_hook(None, fp16_compress_hook)
    return model


def new_step(model, mesh):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    # The first steps overflow, and are skipped.
    scaler = torch.amp.GradScaler(device.type, 2.0**127, enabled=args.loop == "scaler")
    teacher = new_model("fsdp2", mesh["dp"]).requires_grad_(False) if args.frozen else torch.sin
    if args.loop == "fused":
        optimizers = {p: torch.optim.SGD([p], 1e-4) for p in model.parameters()}
        for p in optimizers:
            p.register_post_accumulate_grad_hook(
                lambda p: optimizers[p].step() or optimizers[p].zero_grad()
            )
    if args.loop == "pipeline":
        index, group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
        schedule = ScheduleGPipe(
            PipelineStage(model, index, 2, device, group=group), 2, nn.MSELoss()
        )

    def step(x):
        if args.loop == "pipeline":
            schedule.step(target=x) if index else schedule.step(x)
        else:
            for part in x.chunk(2 if args.loop == "accumulate" else 1):
                scaler.scale((model(part) - teacher(-part)).square().sum()).backward()
        if args.loop != "fused":
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return step


def train(wrapper, mesh):
    step, ends = new_step(model := new_model(wrapper, mesh["dp"]), mesh), []
    random = torch.Generator().manual_seed(dist.get_rank())
    rows = torch.randn(4 * args.steps, args.width, generator=random)
    workers = int(args.folder is not None)
    for x in torch.utils.data.DataLoader(rows, 4, num_workers=workers, worker_init_fn=note_process):
        if args.fault and len(ends) == 2 and dist.get_rank() == dist.get_world_size() - 1:
            exec(args.fault)
        step(x.to(device))
        ends.append(time.perf_counter())
    local = [p.to_local() if wrapper == "fsdp2" else p for p in model.parameters()]
    bits = hashlib.sha1(b"".join(p.detach().cpu().numpy().tobytes() for p in local)).hexdigest()
    seconds = [end - start for start, end in pairwise(ends)]
    return {"bits": bits, "seconds": statistics.mean(seconds[len(seconds) // 2 :])}


def note_process(*_):
    if args.folder:
        (args.folder / f"{os.getpid()}.pid").touch()


def save():
    if args.folder:
        (args.folder / "saved").touch()


if args.no_fp8:
    from float8comm import hardware

    check, gpu = hardware.check_weight_format, torch.device("xpu")  # which has no FP8
    hardware.check_weight_format = lambda format, _: check(format, gpu)
note_process()
atexit.register(save)
device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank(0)))
dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
stages = 2 if args.loop == "pipeline" else 1
shape = stages, dist.get_world_size() // stages
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp"))
try:
    for wrapper in args.wrappers:
        if args.report:
            from float8comm import track

            with track() as traffic:
                result = train(wrapper, mesh) | {"bytes": traffic.bytes_sent}
        else:
            result = train(wrapper, mesh)
        if dist.get_rank() == 0:
            sys.stdout.write(f"result {json.dumps(result)}\n")
finally:
    save()
dist.barrier()
dist.destroy_process_group()

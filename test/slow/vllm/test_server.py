"""A real vLLM server on loopback, driven as the manual says, and by TRL."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import requests
import torch
from checkpoints import saved_tensors
from commands import ROOT, output_of
from support import assert_same_bits
from test_engine import as_vllm_holds, new_model, step
from trainers import arguments, new_tokenizer
from transformers import Trainer
from vllm_on_cpu import OPTIONS

from float8comm.distributed import WeightSender
from float8comm.integrations.transformers import sync_to_vllm

PROMPT = [2 + index % 200 for index in range(300)]  # which fills two of the prefix cache's blocks


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder, self.url = folder, f"http://127.0.0.1:{self.port}"

    def post(self, route, **body):
        response = requests.post(f"{self.url}/{route}", json=body, timeout=120)
        assert response.ok, response.text
        return response

    def is_up(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=30).ok

    def parameters(self, rank=0):
        self.post("collective_rpc", method="save_parameters", args=[str(self.folder)])
        return torch.load(self.folder / f"{rank}.pt")

    def answer(self):
        """Returns the next token's likeliest values, and how much of the prompt was cached."""
        reply = self.post("v1/completions", prompt=PROMPT, max_tokens=1, temperature=0, logprobs=5)
        [best] = reply.json()["choices"][0]["logprobs"]["top_logprobs"]
        cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        return torch.tensor(sorted(best.values(), reverse=True)), cached


@contextmanager
def serving(folder, *flags):
    new_model().save_pretrained(folder / "start"), new_tokenizer().save_pretrained(folder / "start")
    server, script = Server(folder), Path(__file__).with_name("vllm_on_cpu.py")
    options = [
        f"--{key}" if value is True else f"--{key}={value}" for key, value in OPTIONS.items()
    ]
    command = [sys.executable, script, "serve", folder / "start", *options, *flags]
    command += ["--host=127.0.0.1", f"--port={server.port}", "--enable-prompt-tokens-details"]
    command += ["--weight-transfer-config", '{"backend": "float8comm"}']
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            while not server.is_up():
                assert process.poll() is None
                time.sleep(0.5)
            yield server
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.terminate(), process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server


def in_bf16(tensors):
    return as_vllm_holds({name: tensor.bfloat16() for name, tensor in tensors.items()})


def test_the_manuals_steps_leave_no_stale_token(server, tmp_path):
    page = (ROOT / "docs" / "export.md").read_text()
    [sample] = [code for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if "pause" in code]
    model = step(new_model())
    names = {"server": server.url, "directory": str(tmp_path)}
    names["sender"] = WeightSender(model, tmp_path)
    for _ in range(2):
        server.answer()
        old, cached = server.answer()
        assert cached
        step(model)
        exec(sample, names)
        new, cached = server.answer()
        assert not cached
        assert_same_bits(server.parameters(), in_bf16(model.state_dict()))
        expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).topk(5).values
        assert (new - expected).abs().max() < 0.02 < (old - expected).abs().max()


def test_the_grpo_example(server, tmp_path):
    start, sync, trained = server.folder / "start", tmp_path / "sync", tmp_path / "trained"
    options = "--model", start, "--server", server.url, "--output", trained
    output_of(ROOT / "examples/grpo_trainer.py", sync.name, *options, ranks=2, cwd=tmp_path)
    first, last = (in_bf16(saved_tensors(folder)) for folder in (start, trained))
    assert_same_bits(server.parameters(), last)
    assert any(not last[name].equal(weight) for name, weight in first.items())
    assert len(list(sync.glob("*5-*/*.delta"))) == 2  # one from each shard


def new_trainer(server, folder, **options):
    import trl
    from datasets import Dataset
    from trl.generation.vllm_client import VLLMClient

    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    settings |= {"per_device_train_batch_size": 4, "num_generations": 4, "max_steps": 3}
    settings |= {"max_completion_length": 8, "bf16": False}
    check = VLLMClient._check_weight_transfer  # of the server, and that the trainer has a GPU
    with patch.object(VLLMClient, "_check_weight_transfer", lambda self, _: check(self, "cuda")):
        return trl.GRPOTrainer(
            new_model(),
            lambda completions, **_: [float(sum(map(ord, text))) for text in completions],
            arguments(folder, trl.GRPOConfig, **settings),
            train_dataset=Dataset.from_list([{"prompt": f"{n} + {n} is"} for n in range(16)]),
            processing_class=new_tokenizer(),
            **options,
        )


def test_trl_generates_with_each_steps_adapters(server, tmp_path):
    from peft import LoraConfig

    adapters = LoraConfig(target_modules=["q_proj", "v_proj"])
    trainer = new_trainer(server, tmp_path, peft_config=adapters)
    sync_to_vllm(trainer, tmp_path / "sync", complete_every=2)
    trainer.train()
    gaps = [log.get("sampling/sampling_logp_difference/max") for log in trainer.state.log_history]
    assert max(gaps[:3]) < 0.02
    trainer.vllm_generation.sync_weights()
    merged = in_bf16(trainer.model.merge_and_unload().state_dict())
    assert_same_bits(server.parameters(), merged)
    joined = "model.layers.0.self_attn.qkv_proj.weight"
    assert not merged[joined].equal(in_bf16(new_model().state_dict())[joined])


def test_sync_to_vllm_says_what_is_wrong(server, tmp_path):
    with pytest.raises(TypeError, match="must be a transformers Trainer"):
        sync_to_vllm(new_model(), tmp_path)
    with pytest.raises(ValueError, match="use_vllm=True"):
        sync_to_vllm(Trainer(new_model(), arguments(tmp_path)), tmp_path)
    trainer, before = new_trainer(server, tmp_path), server.parameters()
    generation, nccl = trainer.vllm_generation, {"weight_transfer_config": {"backend": "nccl"}}
    with patch.object(generation, "lora_sync", True), pytest.raises(ValueError, match="adapter"):
        sync_to_vllm(trainer, tmp_path)
    with (
        patch.object(generation.vllm_client, "get_server_info", lambda: nccl),
        pytest.raises(ValueError, match="backend is nccl"),
    ):
        sync_to_vllm(trainer, tmp_path)
    sync_to_vllm(trainer, "memory://which-the-server-cannot-see")
    with pytest.raises(OSError, match=r"update_weights failed.*it is missing"):
        trainer.train()
    assert_same_bits(server.parameters(), before)


def test_no_worker_changes_unless_all_can_read(tmp_path):
    with serving(tmp_path, "--tensor-parallel-size=2") as server:
        model, before = step(new_model()), [server.parameters(rank) for rank in range(2)]
        version = WeightSender(model, tmp_path / "sync").send()
        server.post("init_weight_transfer_engine", init_info={"directory": str(tmp_path / "sync")})
        server.post("start_weight_update")
        with pytest.raises(AssertionError, match="could not read"):
            server.post("update_weights", update_info=[{"version": version}, {"version": 9}])
        for rank in range(2):
            assert_same_bits(server.parameters(rank), before[rank])
        server.post("start_weight_update")
        server.post("update_weights", update_info={"version": version})
        server.post("finish_weight_update")
        name = "model.layers.1.mlp.down_proj.weight"
        whole = torch.cat([server.parameters(rank)[name] for rank in range(2)], 1)
        assert torch.equal(whole, model.state_dict()[name].bfloat16())

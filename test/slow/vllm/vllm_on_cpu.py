"""vLLM on its CPU platform, with plain PyTorch for the compiled operators that its wheel lacks.

Import it before vLLM, or run it in place of the ``vllm`` command. Loading, reloading, scheduling
and the server are vLLM's own. FP8 models and experts load, but only dense bf16 models generate.
"""

import os
from itertools import pairwise

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

import torch
import torch.nn.functional as F
from vllm import _cpu_ops
from vllm.model_executor.kernels.linear import CPUFp8BlockLinearKernel
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

OPTIONS = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
    "worker_extension_cls": "vllm_on_cpu.Inspection",
}


class Inspection:
    """Methods for vLLM's workers."""

    def parameters(self):
        return {name: p.data.clone() for name, p in self.get_model().named_parameters()}

    def save_parameters(self, folder):
        torch.save(self.parameters(), f"{folder}/{self.rank}.pt")


def packed(weight):
    """Moves every value, as a kernel's layout does. It is its own inverse."""
    return weight.view(torch.uint8).flip(-2).view(weight.dtype)


def stands_in(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    """Yields each request's index, and where its tokens start and end in the batch."""
    for request, span in zip(requests.tolist(), pairwise(starts.tolist()), strict=False):
        yield request, *span


@stands_in
def prepare_prefill_inputs_cpu(ids, next_ids, requests, starts, tokens, prompt_lengths, computed):
    for request, start, end in spans(requests, starts):
        if (first := computed[request]) < prompt_lengths[request]:
            ids[start:end] = tokens[request, first : first + end - start]


@stands_in
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, start, end) in enumerate(spans(requests, starts)):
        positions[start:end] = computed[request] + torch.arange(end - start)
        lengths[row] = computed[request] + end - start


@stands_in
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, *_):
    for row, (request, _, end) in enumerate(spans(requests, starts)):
        if lengths[row] > prompt_lengths[request]:
            ids[end - 1] = last[request].item()
    return starts[1 : len(requests) + 1].long() - 1


@stands_in
def post_update_cpu(requests, computed, last, _, sampled, counts, rejected, starts, tokens, totals):
    for row, (request, start, end) in enumerate(spans(requests, starts)):
        computed[request] += end - start
        if counts[row]:
            last[request] = tokens[request, totals[request]] = sampled[row, 0]
            totals[request] += 1


@stands_in
def gather_block_table_cpu(table, output, requests, *_):
    output[: len(requests)] = table[requests]


@stands_in
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, _, padding):
    slots.fill_(padding)
    for request, start, end in spans(requests, starts):
        own = positions[start:end]
        slots[start:end] = table[request, own // size] * size + own % size


@stands_in
def gumbel_sample_cpu(logits, requests, temperature, seed, positions, applies_temperature, *_):
    temperature = temperature[requests, None]
    noise = -torch.empty(logits.shape).exponential_().log()
    return (logits + noise * (temperature if applies_temperature else temperature > 0)).argmax(-1)


@stands_in
def cpu_attn_get_scheduler_metadata(**_):
    return None


@stands_in
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key
    value_cache[slots // size, :, slots % size] = value


@stands_in
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for row, start, end in spans(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        key, value = (
            cache[block_table[row]].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start)
        output[start:end] = F.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.convert_weight_packed = packed
torch.ops._C.prepack_moe_weight = lambda weight, output, isa: output.copy_(packed(weight))
# Any processor takes the same route: the runner that needs no Triton, and AMX's FP8 kernels.
CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
torch.cpu._is_amx_tile_supported = lambda: False
CPUFp8BlockLinearKernel.is_supported = classmethod(lambda *_: (True, None))
CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()

"""torchtitan's own trainer.   torchrun --nproc-per-node 4 examples/with_torchtitan.py --layout tp

In a recipe of yours, only the call to ``enable`` is needed. The rest makes a small model and data.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torchtitan_on_cpu  # noqa: F401
import trainer

from float8comm import track
from float8comm.integrations.torchtitan import enable  # before torchtitan's trainer is imported

# isort: split
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.config import Configurable
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform
from torchtitan.models.common.attention.attention import VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.observability.logging import init_logger
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

CONTEXT = 64
LAYOUTS = {
    "fsdp2": {},
    "hsdp": {"data_parallel_replicate_degree": 2},
    "tp": {"tensor_parallel_degree": 2},
    "cp": {"context_parallel_degree": 2},
    "3d": {"tensor_parallel_degree": 2, "pipeline_parallel_degree": 2, "num_pp_microbatches": 2},
    "moe": {"expert_parallel_degree": 2},
}


class NoTokenizer(Configurable):
    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config): ...

    def __init__(self, config: Config, **_: Any) -> None: ...


class Bytes(BaseDataLoader):
    """Random stretches of a text."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        text: Path | None = None

    def __init__(
        self, config: Config, dp_rank: int, num_tokens_per_microbatch: int, **_: Any
    ) -> None:
        self.rows = trainer.bytes_of(trainer.read_text(config.text)).unfold(0, CONTEXT + 1, 1)
        self.rank, self.tokens, self.step = dp_rank, num_tokens_per_microbatch, 0

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        while True:
            self.step += 1
            random = torch.Generator().manual_seed(self.step << 16 | self.rank)
            rows = self.rows[
                torch.randint(len(self.rows), (self.tokens // CONTEXT,), generator=random)
            ]
            yield TokenizedTrainingMicrobatch(
                input=rows[:, :-1].flatten(),
                labels=rows[:, 1:].flatten(),
                positions=torch.arange(self.tokens) % CONTEXT,
                padding_mask=torch.zeros(self.tokens, dtype=torch.bool),
                loss_token_counts=torch.tensor(self.tokens),
                routing_token_counts=torch.tensor([self.tokens]),
            )

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


def small_recipe(
    layout: str, steps: int, tokens: int, folder: str, text: Path | None = None
) -> Trainer.Config:
    parallelism = ParallelismConfig(**LAYOUTS[layout])
    # The stock recipe's own model would be refused under context parallelism.
    recipe = llama3_debugmodel(CONTEXT, parallelism=replace(parallelism, context_parallel_degree=1))
    recipe.parallelism = parallelism
    recipe.model = small_model(parallelism, has_experts=layout == "moe")
    if layout == "cp":
        ulysses = ContextParallelTransform(
            inner_attention_map={VarlenInnerAttention: UlyssesVarlenInnerAttention}
        )
        recipe.model = ulysses.transform(recipe.model)
    recipe.loss.loss_fn.global_vocab_size = 256
    recipe.tokenizer, recipe.dataloader = NoTokenizer.Config(), Bytes.Config(text=text)
    recipe.training.steps, recipe.training.num_tokens_per_microbatch_per_dp_rank = steps, tokens
    recipe.training.disable_cuda_graphs, recipe.activation_remat = True, None
    recipe.debug.seed, recipe.dump_folder = 0, folder
    return recipe


def small_model(parallelism: ParallelismConfig, has_experts: bool) -> Any:
    """A debug model of torchtitan's, with two narrow layers and a token for each byte."""
    family, flavor = (qwen3, "debugmodel_moe") if has_experts else (llama3, "debugmodel")
    model = family.build_model_config(flavor, parallelism=parallelism, seq_len=CONTEXT)
    sizes = {"n_layers": 2, "dim": 128, "n_heads": 4, "attn_backend": "varlen", "enable_sp": True}
    rope = model.layers[0].attention.rope
    rope.dim = 32
    if has_experts:
        experts = {"moe_hidden_dim": 128, "num_experts": 4, "top_k": 2, "enable_ep": True}
        model.layers = qwen3._build_qwen3_moe_layers(
            n_kv_heads=4, head_dim=32, rope=rope, **sizes, **experts
        )
    else:
        model.layers = llama3._build_llama3_layers(hidden_dim=256, rope=rope, **sizes)
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = 128
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 256
    model.norm.normalized_shape, model.local_compile_regions = 128, []
    return model


if __name__ == "__main__":
    parser = trainer.options(__doc__, steps=20)
    parser.add_argument("--layout", choices=LAYOUTS, default="fsdp2")
    parser.add_argument("--recipe", default="fp8", help="float8comm's")
    args = parser.parse_args()
    init_logger()
    with tempfile.TemporaryDirectory() as output, track() as traffic:
        recipe = small_recipe(args.layout, args.steps, 4096, output, args.text)

        recipe = enable(recipe, args.recipe)  # the one line

        run = recipe.build()
        run.train()
        run.close()
    if torch.distributed.get_rank() == 0:
        print(traffic)
    torch.distributed.destroy_process_group()

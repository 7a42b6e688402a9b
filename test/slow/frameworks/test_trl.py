import math
import warnings
from unittest.mock import patch

import pytest
from parameterized import parameterized
from ranks import shared_directory
from support import assert_equal
from trainers import FSDP2, arguments, launch, losses_of, new_model, new_tokenizer

from float8comm import Float8CommConfig, track
from float8comm.distributed.interception import rules
from float8comm.distributed.transport.state import states
from float8comm.integrations.transformers import enable

trl = pytest.importorskip("trl", reason="needs requirements/frameworks.txt")

EXPERTS = {"kind": "mixtral", "tp_size": 2, "ep_size": 2}


def new_dpo_trainer(folder, policy, reference, **options):
    from datasets import Dataset

    pairs = [
        {
            "prompt": f"{n} + {n} is",
            "chosen": f" {2 * n}, of course",
            "rejected": f" not {n} at all",
        }
        for n in range(32)
    ]
    options |= {"max_steps": 2, "bf16": False, "router_aux_loss_coef": 0.0}  # DPO's loss alone
    settings = arguments(folder, trl.DPOConfig, **options)
    data = Dataset.from_list(pairs)
    return trl.DPOTrainer(
        policy, reference, settings, train_dataset=data, processing_class=new_tokenizer()
    )


def _first_loss(parallelism, store_frozen, uses_accelerate):
    with shared_directory() as folder:
        policy, reference = (new_model(folder, **parallelism) for _ in range(2))
        if store_frozen:
            policy.model.layers[0].requires_grad_(False)
        options = FSDP2 if uses_accelerate else {}
        trainer = new_dpo_trainer(folder, policy, reference, **options)
        enable(trainer, Float8CommConfig(store_frozen=store_frozen), min_bytes=0)
        with track() as traffic:
            trainer.train()
    first, second = losses_of(trainer)
    print(f"first loss {first:.7f}")
    assert abs(first - math.log(2)) < 1e-6 and second < first
    assert traffic.bytes_sent < 0.5 * traffic.bytes_uncompressed
    is_sharded = uses_accelerate or "fsdp_size" in parallelism
    assert ("fsdp all_gather" in traffic.operations) == is_sharded
    # The experts' outputs are gathered so. The head's weight, for TRL's fused loss, must not be.
    assert ("all_gather" in traffic.operations) == ("ep_size" in parallelism)


@parameterized.expand(
    [
        ("ddp", {}, False, False),
        ("stored", {}, True, False),
        ("accelerate_fsdp2", {}, False, True),
        ("fsdp2", {"fsdp_size": 2}, False, False),
        ("tp", {"tp_size": 2}, False, False),
        ("experts", EXPERTS | {"ep_implementation": "all_to_all"}, False, False),
    ]
)
def test_the_first_loss_of_dpo_is_ln_2(_, *options):
    launch(_first_loss, *options)


def _unlike_references():
    with shared_directory() as folder:
        trainer = new_dpo_trainer(folder, new_model(folder, fsdp_size=2), new_model(folder))
        trainer.args.precompute_ref_log_probs = True
        with pytest.raises(ValueError, match="ran the reference with exact weights"):
            enable(trainer)
        trainer.args.precompute_ref_log_probs = False
        with pytest.raises(ValueError, match="policy's weights but the reference model's nothing"):
            enable(trainer)
        assert "Float8Comm" not in repr(trainer.model) + repr(trainer.ref_model)
        enable(trainer, "lossless")
        trainer = new_dpo_trainer(folder, *(new_model(folder, fsdp_size=2) for _ in range(2)))
        with pytest.warns(UserWarning, match="can swamp the small difference"):
            enable(trainer, "fp8")
        trainer = new_dpo_trainer(folder, *(new_model(folder, **EXPERTS) for _ in range(2)))
        with pytest.raises(ValueError, match='ep_implementation="all_to_all"'):
            enable(trainer)
        enable(trainer, activation_format=None)
        trainer = new_dpo_trainer(folder, *(new_model(folder, **EXPERTS) for _ in range(2)))
        trainer.beta = 0  # as in GRPO, which then has no reference
        enable(trainer)
        with patch.object(rules, "has_only_fast_links", return_value=True):
            trainer = new_dpo_trainer(folder, new_model(folder, tp_size=2), new_model(folder))
            for state in states.values():
                state.has_only_fast_links.clear()
            enable(trainer)  # which inside a node rounds neither


def test_a_reference_that_cannot_be_rounded_alike():
    launch(_unlike_references)


def _lossless_dpo():
    def train(recipe):
        trainer = new_dpo_trainer(folder, new_model(folder), new_model(folder), **FSDP2)
        if recipe:
            enable(trainer, recipe)
        with track() as traffic:
            trainer.train()
        return [p.full_tensor() for p in trainer.model.state_dict().values()], traffic

    with shared_directory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", module="float8comm|test_trl")
        (expected, _), (found, traffic) = train(None), train("lossless")
    assert_equal(found, expected)
    gathered = traffic.operations["fsdp all_gather"]
    assert gathered.bytes_sent < 0.7 * gathered.bytes_uncompressed


def test_dpo_under_the_lossless_recipe_has_the_plain_runs_bits():
    launch(_lossless_dpo)


def _fine_tunes_adapters():
    from datasets import Dataset
    from peft import LoraConfig

    with shared_directory() as folder:
        trainer = trl.SFTTrainer(
            new_model(folder),
            arguments(folder, trl.SFTConfig, bf16=False, **FSDP2),
            train_dataset=Dataset.from_list([{"text": f"{n} + {n} is {2 * n}"} for n in range(64)]),
            processing_class=new_tokenizer(),
            peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]),
        )
        enable(trainer, "accurate")
        with track() as traffic:
            trainer.train()
    assert losses_of(trainer)[-1] < losses_of(trainer)[0]
    gathered = traffic.operations["fsdp all_gather"]
    assert gathered.bytes_sent < 0.5 * gathered.bytes_uncompressed


def test_supervised_fine_tuning_of_adapters_under_fsdp2():
    launch(_fine_tunes_adapters)

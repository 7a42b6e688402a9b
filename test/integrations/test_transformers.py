import pytest
import torch
from ranks import shared_directory
from support import assert_between, assert_equal

from float8comm import NVFP4, Float8CommConfig, WireFormat, track

trainers = pytest.importorskip("trainers", reason="needs transformers")


def _resumes():
    from float8comm.integrations.transformers import enable

    def train(config, **options):
        trainer = trainers.new_trainer(
            trainers.new_model(folder), folder, save_strategy="steps", save_steps=2
        )
        if config:
            enable(trainer, config)
        with track() as sent:
            trainer.train(**options)
        return list(trainer.model.parameters()), sent

    with shared_directory() as folder:
        config = Float8CommConfig(error_feedback=True)
        train(None)
        with pytest.warns(UserWarning, match="start afresh"):
            train(config, resume_from_checkpoint=str(folder / "checkpoint-2"))
        unbroken, sent = train(config)
        resumed, _ = train(config, resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert_equal(resumed, unbroken)
    assert_between(sent.bytes_sent / sent.bytes_uncompressed, 0.25, 0.27)


@pytest.mark.slow
def test_a_resumed_trainer_with_error_feedback_equals_an_unbroken_one():
    trainers.launch(_resumes)


def test_bad_arguments(tmp_path):
    from float8comm.integrations.transformers import enable

    trainer = trainers.new_trainer(trainers.new_model(tmp_path), tmp_path)
    with pytest.raises(TypeError, match="must be a transformers Trainer"):
        enable(trainer.model)
    with pytest.raises(ValueError, match="unknown recipe 'fp7'; use one of 'fp8', 'accurate'"):
        enable(trainer, "fp7")
    with pytest.raises(TypeError, match="activation_format"):
        enable(trainer, activation_format=torch.int8)
    enable(trainer)
    assert "weight_format=int8 per 128 rotated" in repr(trainer.model)
    with pytest.raises(ValueError, match="already enabled"):
        enable(trainer)


def test_recipes_by_name():
    int8 = WireFormat(torch.int8, rotate=True)
    assert Float8CommConfig.from_recipe_name("fp8") == Float8CommConfig()
    accurate = Float8CommConfig.from_recipe_name("accurate")
    assert accurate == Float8CommConfig(weight_format=int8)
    for name, format in ("4bit", NVFP4), ("lossless", None):
        expected = Float8CommConfig(weight_deltas=True, weight_format=None, grad_format=format)
        assert Float8CommConfig.from_recipe_name(name) == expected
    accurate.seed = 1
    assert Float8CommConfig.from_recipe_name("accurate").seed == 0
    for name in "FP8", None, ["fp8"]:
        with pytest.raises(ValueError, match="use one of 'fp8', 'accurate'"):
            Float8CommConfig.from_recipe_name(name)

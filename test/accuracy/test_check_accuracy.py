import copy
import json
import math
import os
import random
import shutil
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from llama import Llama, next_token_loss
from parameterized import parameterized
from ranks import on_ranks
from support import assert_equal, each, rounded
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import full, shard, step, tokens, twins

from float8comm import Float8CommConfig, PerBlock, PerTensor, check_accuracy, cli
from float8comm.accuracy import Rounder
from float8comm.config import RECIPES

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]


def run(model):
    logits = model(tokens(0))
    return SimpleNamespace(loss=next_token_loss(logits, tokens(0)), logits=logits)


def gradients(model):
    return torch.cat([full(parameter.grad).flatten() for parameter in model.parameters()])


@parameterized.expand(
    each(
        *map(Float8CommConfig.from_recipe_name, RECIPES),
        Float8CommConfig(granularity=PerTensor()),
        Float8CommConfig(granularity=PerBlock([24, 32])),
        Float8CommConfig(fp8_matmul=True, emulate=True),
    )
)
@on_ranks(2)
def test_it_matches_a_real_step(config):
    plain, real = twins(Llama(64, 1), config)
    _, unreduced = twins(plain, Float8CommConfig(**vars(config) | {"grad_format": None}))
    report = check_accuracy(plain, run, config)
    exact_loss, loss, _ = (step(m, batch=tokens(0)) for m in (plain, shard(real), shard(unreduced)))
    assert (report.loss, report.exact_loss) == (loss.item(), exact_loss.item())
    # Each rank's own term is not rounded, and here both ranks have the same terms.
    noise = 2 * gradients(real) - gradients(unreduced) - gradients(plain)
    expected = 20 * math.log10(gradients(plain).norm() / noise.norm())
    assert report.gradient_snr == pytest.approx(expected, abs=0.05)


def test_kl_is_that_of_weights_rounded_by_hand():
    model = Llama(64, 2)
    by_hand = copy.deepcopy(model)
    for parameter in by_hand.layers.parameters():
        if parameter.ndim == 2:
            parameter.data = rounded(parameter)
    exact, found = (run(m).logits.flatten(0, 1).double().log_softmax(-1) for m in (model, by_hand))
    report = check_accuracy(model, run, Float8CommConfig())
    assert report.kl == pytest.approx(
        F.kl_div(found, exact, reduction="batchmean", log_target=True).item(), 1e-3
    )
    assert report.top1_changed == (exact.argmax(1) != found.argmax(1)).double().mean()
    worst = [min(layer[1:]) for layer in report.layers]
    assert worst == sorted(worst) and report.layers[0].name in repr(report)
    assert {layer.name for layer in report.layers if layer.weight_snr < 35} == {
        name for name, p in model.named_parameters() if p.ndim == 2 and "layers" in name
    }


def test_everything_is_left_as_it_was_and_both_passes_draw_alike():
    model = nn.Sequential(
        nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.TransformerEncoderLayer(32, 2, 32)
    )
    model[0].weight.grad = torch.ones(32, 32)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()

    def noisy(model):
        return checkpoint(model, torch.randn(8, 32), use_reentrant=False)[0, 0] * random.random()

    report = check_accuracy(model, noisy, Float8CommConfig(weight_format=None, grad_format=None))
    assert report.loss == report.exact_loss and report.gradient_snr == math.inf
    report = check_accuracy(model, noisy, Float8CommConfig())
    assert report.kl is None and report.top1_changed is None and 10 < report.gradient_snr < 40
    # Attention uses this weight without calling its module.
    assert {n: snr for n, snr, _ in report.layers}["3.self_attn.out_proj.weight"] < 35
    assert_equal((model.state_dict(), torch.get_rng_state()), before[:2])
    assert random.getstate() == before[2]
    assert [p.grad is not None for p in model.parameters()].count(True) == 1
    assert model[0].weight.grad.eq(1).all() and type(model[0].weight) is nn.Parameter


def test_rounded_weights_do_not_pile_up(monkeypatch):
    made, most, weight = [], [], Rounder.weight

    def counted(*args):
        made.append(weakref.ref((result := weight(*args)).untyped_storage()))
        most.append(sum(storage() is not None for storage in made))
        return result

    monkeypatch.setattr(Rounder, "weight", counted)
    check_accuracy(Llama(32, 4), run, Float8CommConfig())
    assert len(made) == 2 * 28 and max(most) <= 2


def test_it_takes_a_recipes_name():
    model, reports = Llama(32, 1), []
    for name in RECIPES:
        reports.append(str(check_accuracy(model, run, name)))
        assert reports[-1] == str(check_accuracy(model, run, Float8CommConfig(**RECIPES[name])))
    assert len(set(reports)) >= 4


@on_ranks(1)
def test_bad_input():
    config = Float8CommConfig()
    for arguments, message in [
        ((shard(Llama(32, 1)), run, config), "embedding.weight is sharded"),
        ((Llama(32, 1).to("meta"), run, config), "meta device"),
        ((Llama(32, 1), lambda model: model(tokens()), config), "must return a loss"),
        ((Llama(32, 1), run, None), "not a config"),
        ((Llama(32, 1), run, "fp7"), "unknown recipe 'fp7'; use one of 'fp8'"),
        ((Llama(32, 1).double(), run, config), "float64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            check_accuracy(*arguments)


def test_the_command(tmp_path, monkeypatch, capsys):
    import tokenizers
    import transformers

    words = {word: index for index, word in enumerate("? a the of is object".split())}  # noqa: SIM905
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 6}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["float8comm", "accuracy", *map(str, arguments)])
        cli.main()
        return capsys.readouterr().out

    out = call(tmp_path, "--json", tmp_path / "found.json", "--plot", tmp_path / "layers.png")
    found = json.loads((tmp_path / "found.json").read_text())
    assert [*found] == ["bf16", *RECIPES] and all(f"| {name} " in out for name in found)
    assert found["lossless"]["kl"] == 0 < found["bf16"]["kl"] < found["accurate"]["kl"]
    assert 0 < found["accurate"]["kl"] < found["fp8"]["kl"] / 5
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
    assert [*json.loads(call(tmp_path, "--recipe", "fp8", "--json"))] == ["bf16", "fp8"]
    assert "on 600 tokens" in call(tmp_path, "--recipe", "lossless", "--tokens", 600, "--max-kl", 0)
    between = found["fp8"]["kl"] / 2
    (tmp_path / "adapter").mkdir(), (tmp_path / "adapter/adapter_config.json").write_text("{}")
    encoder = transformers.BertConfig(num_attention_heads=2, **sizes)
    transformers.BertForMaskedLM(encoder).save_pretrained(tmp_path / "bert")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        tmp_path / "bert"
    )
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path / "scorer")
    shutil.copy(tmp_path / "tokenizer.json", tmp_path / "scorer")
    (tmp_path / "empty.txt").touch()
    for name in "bare", "cut":
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / name)
    transformers.GPT2Config().save_pretrained(tmp_path / "bare_gpt2")
    shutil.copy(tmp_path / "tokenizer.json", tmp_path / "cut")
    os.truncate(tmp_path / "cut/model.safetensors", 9000)
    for arguments, message in [
        ([tmp_path / "no" / "model"], "cannot load .*model: there is no such folder"),
        ([tmp_path, "--text", tmp_path / "none.txt"], "cannot read .*none.txt"),
        ([tmp_path, "--text", tmp_path / "empty.txt"], "fewer than two tokens"),
        ([tmp_path, "--recipe", "fp4"], "accurate"),
        (
            [tmp_path, "--recipe", "fp8", "accurate", "--max-kl", between],
            r"above .* for fp8 \(.*\d\)$",
        ),
        ([tmp_path, "--tokens", 1], "--tokens must be at least 2"),
        ([tmp_path, "--max-kl", "nan"], "--max-kl must be at least 0"),
        ([tmp_path, "--json", tmp_path / "found.json/x"], "cannot write to"),
        ([tmp_path / "bare"], "has no tokenizer"),
        ([tmp_path / "bare_gpt2"], "has no tokenizer"),
        ([tmp_path / "cut"], "weights file is cut short"),
        ([tmp_path / "scorer"], "has no lm_head.weight"),
        ([tmp_path / "adapter"], "holds a PEFT adapter"),
        ([tmp_path / "bert"], "bert model sees later tokens"),
    ]:
        with pytest.raises(SystemExit, match=message):
            call(*arguments)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="pip install transformers"):
        call(tmp_path)

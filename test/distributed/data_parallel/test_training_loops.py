"""Accumulation, clipping, loss scaling, evaluation and a second model."""

import pytest
import torch
import torch.distributed as dist
from compressed_runs import WAYS, WRAPS, assert_compressed, check, small
from llama import next_token_loss
from parameterized import parameterized
from ranks import DEVICE, measured, on_ranks
from support import assert_near
from training import assert_same_gradients, full, shard, step, tokens

from float8comm import Float8CommConfig

pytestmark = pytest.mark.off_route


@on_ranks(2)
def test_four_micro_batches_are_close_to_one_batch():
    plain, ours = map(shard, small())
    batch = tokens(shape=(4, 16))
    step(plain, batch=batch)
    with measured() as sent:
        for index, rows in enumerate(batch.split(1)):
            ours.set_requires_gradient_sync(index == 3)
            (next_token_loss(ours(rows), rows) / 4).backward()
    assert sent.traffic.operations["fsdp reduce_scatter"].calls == 3
    assert_compressed(sent)
    assert_same_gradients(ours, plain)


@parameterized.expand([(wrap, kind) for (wrap,) in WRAPS for kind in ("foreach", "fused")])
@on_ranks(2)
def test_clipping_and_optimisers(wrap, kind):
    results = []
    for model in map(wrap, small()):
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        with measured() as sent:
            for _ in range(3):
                loss = step(model)
                norm = full(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
        results.append(torch.stack([loss, norm]))
    assert_compressed(sent)
    assert_near(results[1], results[0], 0.02)


@parameterized.expand(WRAPS)
@on_ranks(2)
def test_one_inf_makes_the_loss_scaler_skip_on_every_rank(wrap):
    model = wrap(inner := small()[1])
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE)
    spike = torch.ones(128)
    inner.norm.register_forward_hook(
        lambda _, __, y: y.register_hook(lambda grad: grad * spike) and None
    )
    for is_bad in True, False:
        spike[0] = torch.inf if is_bad and dist.get_rank() == 1 else 1
        before, scale = full(inner.embedding.weight).clone(), scaler.get_scale()
        optimizer.zero_grad()
        scaler.scale(next_token_loss(model(tokens()), tokens())).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(full(inner.embedding.weight), before) == is_bad
        assert scaler.get_scale() == (scale / 2 if is_bad else scale)


@parameterized.expand(WAYS)
@on_ranks(2)
def test_evaluation_between_steps(wrap, config):
    def run(model):
        loss = step(model)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_near(next_token_loss(model(tokens()), tokens()), loss, 1e-5)
        return loss

    check([wrap(model) for model in small(config)], run)


@parameterized.expand(WRAPS)
@on_ranks(2)
def test_two_models_keep_their_own_settings(wrap):
    plain, ours = map(wrap, small())
    other = wrap(small(Float8CommConfig(grad_format=None))[1])
    check([plain, ours])
    with measured() as sent:
        step(plain)
    assert not sent.traffic.operations
    with measured() as sent:
        step(other)
    sums = [row for name, row in sent.traffic.operations.items() if "reduce" in name]
    assert all(row.bytes_sent == row.bytes_uncompressed for row in sums)

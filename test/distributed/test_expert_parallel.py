import copy

import pytest
import torch
from expert_parallel import parallelize
from experts import MixtureOfExperts
from llama import Llama, next_token_loss
from ranks import DEVICE, measured, on_ranks
from support import assert_between, assert_near
from training import assert_same_gradients, tokens

pytestmark = pytest.mark.route(part="model-parallel")


@on_ranks(4)
def test_experts_on_their_own_mesh():
    model, batch = Llama(128, 1, MixtureOfExperts).bfloat16(), tokens(shape=(4, 64))
    # A router that rounding cannot sway, and that sends one rank no tokens.
    router = model.layers[0].feed_forward.router = torch.nn.Linear(128, 4).bfloat16()
    router.bias.data = torch.tensor([5.0, 5.0, 0.0, 0.0]).bfloat16()
    plain, ours = (
        parallelize(copy.deepcopy(model), False, torch.device(DEVICE)),
        parallelize(model, True, torch.device(DEVICE)),
    )
    next_token_loss(expected := plain(batch), batch).backward()
    with measured() as forward:
        logits = ours(batch)
    with measured() as backward:
        next_token_loss(logits, batch).backward()
    assert_near(logits, expected)
    assert_same_gradients(ours, plain, 0.15)
    for sent in forward, backward:
        row = sent.traffic.operations["all_to_all"]
        assert row.bytes_uncompressed == 2 * batch.numel() * 128 * 2
        assert_between(row.bytes_sent / row.bytes_uncompressed, 0.5, 0.53)
        assert_between(sent.traffic.bytes_sent / sent.wire, 0.97, 1)

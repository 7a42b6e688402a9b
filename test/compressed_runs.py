"""Checks that a small model trains as its plain copy does, and stays compressed."""

from llama import Llama
from ranks import measured
from support import assert_near, each
from torch.nn.parallel import DistributedDataParallel as DDP
from training import assert_same_gradients, shard, step, twins

from float8comm import Float8CommConfig

MATMUL = Float8CommConfig(fp8_matmul=True)
WRAPS = each(shard, DDP)
# FSDP2 with decoded weights, FSDP2 with weights that stay in FP8, and DDP.
WAYS = [(shard, None), (shard, MATMUL), (DDP, None)]


def assert_compressed(sent):
    """These models are fp32, and their embeddings and heads are gathered as they are."""
    assert sent.traffic.operations
    for name, row in sent.traffic.operations.items():
        limit = 0.5 if "gather" in name else 0.27
        assert 0 < row.bytes_sent <= limit * row.bytes_uncompressed, sent.traffic


def check(models, run=step, limit=0.15):
    plain, ours = models
    for _ in range(2):
        plain.zero_grad(), ours.zero_grad()
        expected = run(plain)
        with measured() as sent:
            loss = run(ours)
    assert_near(loss, expected, 0.01)
    assert_compressed(sent)
    assert sent.wire < 1.1 * sent.traffic.bytes_sent, "something else was sent"
    assert_same_gradients(ours, plain, limit)


def small(config=None):
    return twins(Llama(128, 2), config)

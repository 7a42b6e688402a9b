from contextlib import nullcontext

import torch
from parameterized import parameterized
from ranks import on_ranks
from stock_styles import (
    WITH_HEAD,
    WITHOUT_HEAD,
    assert_halved_only_inside,
    block_step,
    calling,
    calls_of,
    everything,
    parallel_block,
)
from support import assert_near, each


@parameterized.expand([(False, "inductor"), (True, "aot_eager")])
@on_ranks(2)
def test_stock_tensor_parallelism(sequence, backend):
    model = torch.compile(calling(parallel_block(sequence)), fullgraph=True, backend=backend)
    block_step(model, everything())
    assert_halved_only_inside(model)


@parameterized.expand(each(False, True))
@on_ranks(2)
def test_an_excluded_module_stays_exact_in_both_directions(was_compiled_before):
    model = parallel_block(sequence=False)
    (_, expected), _ = block_step(model, everything(exclude=[model.head]))
    compiled = torch.compile(calling(model), backend="aot_eager")
    if was_compiled_before:
        block_step(compiled, nullcontext())
    for stance in "default", "fail_on_recompile":
        with torch.compiler.set_stance(stance):
            (_, grad), sent = block_step(compiled, everything(exclude=[model.head]))
        assert calls_of(sent.traffic) == WITHOUT_HEAD
        assert_near(grad, expected, 0.01)
    assert calls_of(block_step(compiled, everything())[1].traffic) == WITH_HEAD

"""Replaying a step on a CPU."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from benchmarks import models
from gptoss_compile import optimize, report
from gptoss_compile.ops import cpu
from gptoss_compile.passes.stock import CACHE_ARGUMENT
from gptoss_compile.runtime import cuda_graphs, tape
from helpers import EXPERT_WEIGHTS, seeded, with_lora

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.oldest, pytest.mark.cpu_build]
SETTINGS = {"min_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}


def built(dtype=torch.bfloat16):
    return optimize(models.build("tiny", "cpu", dtype))


def logits_of(model, rows):
    ids = torch.randint(4, 400, (rows, 11), generator=torch.Generator().manual_seed(rows))
    return torch.stack(seeded(model, input_ids=ids, **SETTINGS).logits)


@pytest.mark.parametrize("lora", [None, {}, {"target_parameters": EXPERT_WEIGHTS}], ids=["plain", "lora", "experts"])
def test_a_replay_has_the_bits_of_a_call_and_serves_every_cache(lora, recwarn):
    model = built() if lora is None else with_lora(built(), target_modules=["v_proj", "o_proj"], **lora).eval()
    with mock.patch.object(cuda_graphs, "MOST_TOKENS", 0):
        expected = [logits_of(model, rows) for rows in (1, 3)]
    with mock.patch.object(tape, "record", side_effect=tape.record) as record:
        assert all(map(torch.equal, [logits_of(model, rows) for rows in (1, 3) * 2], expected * 2))
    assert record.call_count == 2 and not report(model).notes  # For each size.


def test_a_replay_runs_none_of_the_kernels_python_and_follows_the_number_of_threads():
    model, threads = built(), torch.get_num_threads()
    cache = model(ids := torch.tensor([[5]]))[CACHE_ARGUMENT]
    for _ in range(3):
        model(ids, **{CACHE_ARGUMENT: cache})
    library = mock.Mock(wraps=cpu._library())
    with mock.patch.object(cpu, "run") as run, mock.patch.object(cpu, "_library", return_value=library):
        torch.set_num_threads(3)
        model(ids, **{CACHE_ARGUMENT: cache})
        torch.set_num_threads(threads)
    assert not run.called and {call.args[0][0] for call in library.method_calls} == {3}


def test_a_tape_keeps_no_weight_alive():
    logits_of(model := built(), 1)
    projection = model.model.layers[0].self_attn.o_proj
    old = weakref.ref(projection.weight)
    projection.weight = torch.nn.Parameter(-projection.weight)
    logits_of(model, 1)
    gc.collect()
    assert old() is None


def test_attention_that_python_serves_is_not_replayed():
    """It would go on writing to the cache that it was recorded with."""
    model = built(torch.float32)
    with mock.patch.object(cpu, "serves_attention", return_value=False):
        with mock.patch.object(cuda_graphs, "MOST_TOKENS", 0):
            expected = logits_of(model, 1)
        with pytest.warns(UserWarning, match="not replayed"):
            assert torch.equal(logits_of(model, 1), expected)

"""Dense weights in 8 bits, by torchao."""

import math
from pydoc_data.topics import topics
from typing import Any

import transformers

from gptoss_compile import from_pretrained, optimize, restore
from gptoss_compile.cli import SMALL_MODEL

from . import timed, whole
from .harness import OURS, STOCK, Figures, Run

INT8 = f"{OURS}, int8"
ROW = 256  # Tokens.


def _quantized(model: Any) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


def _perplexity(rows: int) -> Figures:
    """On Python's language reference. It is the weights' cost, so stock computes it, on the CPU."""
    text = "\n".join(topics.values())[: 8 * rows * ROW]
    ids = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)(text, return_tensors="pt").input_ids
    ids, model = ids[0, : rows * ROW].view(rows, ROW), restore(from_pretrained(SMALL_MODEL, device_map="cpu"))
    before, after = (math.exp(change(model)(ids, labels=ids).loss) for change in (lambda same: same, _quantized))
    return {"in bf16": before, "in int8": after, "% more": 100 * (after / before - 1)}


def measure(run: Run) -> None:
    model = optimize(timed.built(run))
    whole.decode(run, model, OURS, 1)
    whole.decode(run, _quantized(model), INT8, 1)
    whole.decode(run, model, INT8, 8)
    run.measure("accuracy, 4 layers", INT8, timed.accuracy, _quantized(optimize(timed.built(run, num_hidden_layers=4))))
    run.measure("the small model's perplexity", STOCK, _perplexity, 2 if run.quick else 16)

"""What `invariant=True` costs, beside the default mode on the same model."""

from gptoss_compile import optimize

from . import timed, whole
from .harness import OURS, Run
from .training import lora_step

INVARIANT = f"{OURS}, invariant"


def measure(run: Run) -> None:
    model, length = timed.built(run), 64 if run.quick else 4096
    for contender in (OURS, INVARIANT):
        optimize(model, strict=True, invariant=contender == INVARIANT)
        for batch in (1, 64):
            whole.decode(run, model, contender, batch)
        whole.prefill(run, model, contender, timed.PREFILL)
        run.measure(f"LoRA step, {length} tokens", contender, lora_step, model, length)
    for case in [row["case"] for row in run.rows if row["contender"] == INVARIANT]:
        run.ratio(f"{case}, over the default", "tok/s", (case, INVARIANT), (case, OURS))
    shallow = optimize(timed.built(run, num_hidden_layers=4), invariant=True)
    run.measure("accuracy, 4 layers", INVARIANT, timed.accuracy, shallow)

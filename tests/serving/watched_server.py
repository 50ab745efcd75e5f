"""`gptoss-compile`, whose model process leaves what it sees in the working folder as each request arrives."""

import json
import sys
from pathlib import Path

import torch
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner
from transformers.generation.continuous_batching import RequestState

from gptoss_compile import report
from gptoss_compile.cli import main
from gptoss_compile.serving import batching


def watch(runner_type):
    stock = runner_type.generate

    def generate(runner, request_id, inputs, *rest):
        Path("prompt.json").write_text(json.dumps(torch.as_tensor(inputs["input_ids"]).flatten().tolist()))
        if Path("state.json").exists():  # A test asks for it by making the file.
            counts = {"running": runner.state()[0], "tokens": runner.generated_tokens}
            Path("state.json").write_text(json.dumps(report(runner.model).as_dict() | counts))
        stock(runner, request_id, inputs, *rest)

    runner_type.generate = generate


def evict(state, stock=RequestState.create_equivalent_initial_request):
    Path("evicted").touch()
    return stock(state)


RequestState.create_equivalent_initial_request = evict
batching.FEW_STREAMS = 1  # So that any clients at once are paced as a crowd is.
GenerateRunner.log_stats = lambda _: None  # It would reset the count of tokens.
watch(GenerateRunner)
watch(CBGenerateRunner)

if __name__ == "__main__":
    sys.exit(main())

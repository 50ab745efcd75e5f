"""The served model and its LoRA adapters, as one `Model` for the engine."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.batch import Batch
from ..hf.generate_batch import check_pageable
from ..hf.steps import Steps
from ..log import Fallback


def _with_adapter(model: Any, path: str) -> Any:
    """A copy of the modules with the adapter in them. It shares each weight that the adapter does not bring itself."""
    import peft

    config = peft.PeftConfig.from_pretrained(path)
    if config.peft_type != "LORA" or config.alora_invocation_tokens or config.layer_replication:
        raise ValueError("only LoRA is served, without invocation tokens or replicated layers")
    saved = peft.load_peft_weights(path, device="cpu")
    brought = {name.removeprefix("base_model.model.").replace(".base_layer", "") for name in saved}
    shared = {
        id(weight): nn.Parameter(weight.detach(), False) if type(weight) is nn.Parameter else weight
        for name, weight in model.named_parameters()
        if name not in brought
    }
    config.inference_mode = True
    wrapped = peft.PeftModel(copy.deepcopy(model, shared), config)
    result = wrapped.load_adapter(path, "default")
    if strays := result.missing_keys + result.unexpected_keys:
        raise ValueError(f"its weights do not match the model's, starting with {strays[0]}")
    return wrapped.get_base_model()


def _steps(model: Any) -> Steps:
    try:
        check_pageable(steps := Steps(model.eval()))
    except Fallback as reason:
        raise ValueError(f"the model cannot be served, because {reason}") from None
    return steps


class Models:
    """Each adapter has its own modules, since switching adapters in place would bind every layer anew at each step."""

    def __init__(self, model: Any, adapters: dict[str, str]) -> None:
        self.base = _steps(model)
        self.steps: dict[str | None, Steps] = {None: self.base}
        self.invariant = self.base.invariant
        for name, path in adapters.items():
            try:
                self.steps[name] = _steps(_with_adapter(model, path))
            except (OSError, ValueError, RuntimeError) as error:
                raise ValueError(f"--lora-modules {name}={path}: {error}") from error

    @torch.no_grad()
    def precompile(self, most_tokens: int, most_sequences: int) -> None:
        prompts = [(1, 1 << power) for power in range(most_tokens.bit_length())]
        self.base.precompile(prompts + [(1 << power, 1) for power in range(most_sequences.bit_length())])

    def version(self) -> Hashable:
        """Nothing else has the models, so they never change."""
        return 0

    def __call__(
        self, batch: Batch, ids: Tensor, positions: Tensor, keep: Tensor | None, adapter: str | None
    ) -> Tensor:
        return self.steps[adapter](batch, ids, positions, keep, adapter)

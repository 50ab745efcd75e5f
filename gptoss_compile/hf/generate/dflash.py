"""Drafting a block of tokens in one pass of a DFlash head, which attends to the model's own hidden states.

The head is z-lab's `DFlashDraftModel`, from the `dflash` package or from a checkpoint's own code. Its forward runs as
it is, over a cache of fixed size, so that a CUDA graph can replay it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...engine.batch import pinned, upload
from ...engine.sequence import Numbers
from ...runtime.cuda_graphs import Lease, can_replay
from .. import user_code
from ..steps import Steps
from .drafts import Drafter

ROOM = 1024  # The head's cache grows by so many slots. A CUDA graph attends to all of them.
MOST_ROWS = 128  # New hidden states in a replayed pass. Only a prompt has more.


def head_of(config: Any, assistant: Any) -> Any:
    """The assistant if it is such a head, or None. Each checkpoint's code has its own class, so its parts tell."""
    if not all(hasattr(assistant, name) for name in ("target_layer_ids", "mask_token_id", "block_size", "hidden_norm")):
        return None
    if getattr(config, "speculation_type", None) != "dflash":
        raise ValueError('a DFlash head needs speculation_type="dflash"')
    for name in ("prompt_lookup_num_tokens", "assistant_early_exit", "assistant_ensemble_weight", "use_mtp"):
        if getattr(config, name, None):
            raise ValueError(f"a DFlash head cannot be combined with {name}")
    return assistant


def _check(head: Any, steps: Steps) -> None:
    config, layers, taps, mask = head.config, len(steps.backbone.layers), head.target_layer_ids, head.mask_token_id
    vocabulary, width = steps.model.model.embed_tokens.weight.shape
    device, attentions = steps.like.device, [layer.self_attn for layer in head.layers]
    for fits, problem in (
        (config.hidden_size == width, f"its hidden size is {config.hidden_size}, and the model's is {width}"),
        (config.num_target_layers == layers, f"it was made for {config.num_target_layers} layers, not {layers}"),
        (all(0 <= tap < layers - 1 for tap in taps), f"it reads layers {taps}, and only 0 to {layers - 2} can be read"),
        (mask is not None and 0 <= mask < vocabulary, f"its mask token {mask} is not in the model's vocabulary"),
        (head.block_size > 1, f"its block size is {head.block_size}, which leaves no room for a draft"),
        (head.device == device, f"it is on {head.device}, and the model is on {device}"),
        (config._attn_implementation in ("sdpa", "eager"), 'it must be loaded with attn_implementation="sdpa"'),
        (not any(each.is_causal or each.sliding_window for each in attentions), "it has causal or sliding layers"),
        (not hasattr(head, "candidate_selector"), "it is a DFlash 2 head"),
    ):
        if not fits:
            raise ValueError(f"this DFlash head cannot draft for the model: {problem}")


def _is_replayable(head: Any) -> bool:
    """A graph would skip hooks, and cannot follow rotary frequencies that change with the length."""
    hooked = any(user_code.is_active(getattr(part, name)) for part in head.modules() for name in user_code.HOOKS)
    wrapped = any("forward" in vars(part) for part in head.modules())
    plain = all(type(weight) is nn.Parameter for weight in head.parameters())
    return plain and not (hooked or wrapped) and head.rotary_emb.rope_type in ("default", "yarn", "llama3", "linear")


class _Cache:
    """What the head's layers see of a pool [layers, 2, 1, H_kv, size, D], with a slot for each of their new keys."""

    def __init__(self, pool: Tensor, slots: Tensor) -> None:
        self.pool, self.slots = pool, slots

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        halves = zip(self.pool[layer], (keys, values), strict=True)
        return tuple(half.index_copy_(2, self.slots, new.to(half.dtype)) for half, new in halves)


class DFlash(Drafter):
    """The pool's first slots are the block's, and one follows for each token that the model has read."""

    def __init__(self, head: Any, steps: Steps, past: int) -> None:
        _check(head, steps)
        can_capture = all(run.can_capture for run in steps.survey())
        config, self.head, self.steps = head.config, head, steps
        self.most, self.taps = head.block_size - 1, tuple(head.target_layer_ids)
        self.scale = (vars(config) | getattr(config, "dflash_config", {})).get("input_embedding_scale", 1.0)
        shape = len(head.layers), 2, 1, config.num_key_value_heads, 0, head.layers[0].self_attn.head_dim
        self.pool, self.length, self.unread = steps.like.new_zeros(shape, dtype=head.dtype), 0, list[Tensor]()
        self.replays, self.weights = can_capture and _is_replayable(head), [*head.parameters(), *head.buffers()]
        self.identity = type(head), head.training, config._attn_implementation, repr(vars(config))
        if can_capture and not self.replays:
            cause = "it has hooks, quantized weights or dynamic rotary frequencies"
            steps.state.log.warn_once(f"the DFlash head is not replayed, because {cause}")
        if past:
            steps.state.log.warn_once("the DFlash head drafts without the tokens that were already in the cache")

    def read(self, states: Tensor) -> None:
        if sum(map(len, self.unread)) > MOST_ROWS:  # A long prompt's states are larger than their keys and values.
            self._run(self.head.mask_token_id)
        self.unread.append(states)

    def draft(self, text: Numbers, count: int) -> list[int]:
        return self._run(int(text[-1])).tolist()[1 : count + 1]

    def _make_room(self, needed: int) -> None:
        if (missing := needed - self.pool.shape[4]) > 0:
            self.pool = nn.functional.pad(self.pool, (0, 0, 0, missing + -needed % ROOM))

    def _forward(self, states: Tensor, numbers: Tensor, size: int) -> Tensor:
        """The likeliest token at each place in the block, over the first `size` slots."""
        block, pool, steps = self.most + 1, self.pool[..., :size, :], self.steps
        ids, positions, slots, end = numbers.split((block, len(states) + block, len(states) + block, 1))
        unused = torch.arange(size, device=pool.device) >= end
        hidden = self.head(
            noise_embedding=(steps.model.model.embed_tokens.forward(ids[None]) * self.scale).to(pool.dtype),
            target_hidden=states[None].to(pool.dtype),
            position_ids=positions[None],
            attention_mask=pool.new_zeros(1, 1, block, size).masked_fill(unused, -torch.inf),
            past_key_values=_Cache(pool, slots),
            use_cache=True,
        )
        return steps.model.lm_head(hidden.to(steps.like.dtype))[0].argmax(-1)

    def _run(self, token: int) -> Tensor:
        """Takes in the unread states. Rows that only fill a graph's size go to slots that are not yet in use."""
        states, block, device = torch.cat(self.unread), np.arange(self.most + 1), self.pool.device
        replays = self.replays and len(states) <= MOST_ROWS and can_replay(len(states), device)
        rows = 1 << max(len(states) - 1, self.most).bit_length() if replays else len(states)
        columns, self.length, self.unread = self.length + np.arange(rows), self.length + len(states), []
        ids, end = np.where(block, self.head.mask_token_id, token), len(block) + self.length
        numbers = np.concatenate([ids, columns, self.length + block, len(block) + columns, block, [end]])
        self._make_room(len(block) + int(columns[-1]) + 1)
        if not replays:
            return self._forward(states, upload(numbers, device), end)
        weights = self.pool, *self.weights, self.steps.like
        key = (
            self.identity,
            self.steps.head_identity(),
            rows,
            self.pool.shape,
            *((x.data_ptr(), x.dtype) for x in weights),
        )
        graphs = (lease := Lease(self.steps.state)).on(device)

        def body(values: dict[str, Tensor]) -> dict[str, Tensor]:
            return {"draft": self._forward(values["states"], graphs.numbers[: len(numbers)], self.pool.shape[4])}

        try:
            graphs.load(object(), lambda: pinned(numbers, device))
            return graphs.run(key, body, {"states": states}, (1, len(states)), rows)["draft"].whole.clone()
        finally:
            lease.close()

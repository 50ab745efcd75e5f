"""Running the prompts: their real tokens are packed end to end, so padding costs nothing, and taken in chunks."""

import torch
from torch import Tensor

from .pools import FULL, SLIDING, Pools
from .request import Request
from .step import Keys, Step

CHUNK = 8192  # Tokens. More would be little faster, and activations take about 150 kB for each.


def _chunk(
    step: Step, pools: Pools, row: Tensor, index: Tensor, tokens: Tensor, positions: Tensor, wanted: Tensor
) -> Tensor:
    """A ring cannot hold a chunk, so sliding layers work in a scratch cache: each row's window, then its new tokens."""
    ring, window = pools.tensors[SLIDING], pools.slots[SLIDING]
    rows, counts = row.unique_consecutive(return_counts=True)
    first = index[counts.cumsum(0) - counts]
    history = first.clamp(max=window - 1)
    lengths = history + counts
    owner = torch.repeat_interleave(lengths)  # For each scratch slot, its place in `rows`.
    held = torch.arange(len(owner)) + (first + counts - lengths.cumsum(0))[owner]  # And the index that it holds.
    ring_slots = pools.slot(SLIDING, rows[owner], held)
    (new,), (old,) = torch.where(held >= first[owner]), torch.where(held < first[owner])
    (kept,) = torch.where(held >= (first + counts - window)[owner])
    slots = pools.slot(FULL, row, index)

    def moved(*tensors: Tensor) -> tuple[Tensor, ...]:
        return torch.cat(tensors).to(ring.device, non_blocking=True).split([len(tensor) for tensor in tensors])

    ranges = slots, slots - index, slots + 1, new, new - index.clamp(max=window - 1), new + 1
    tokens, positions, *on_device = (x[None] for x in moved(tokens, positions, *ranges))
    wanted, old, old_slots, kept, kept_slots = moved(wanted, old, ring_slots[old], kept, ring_slots[kept])
    scratch = ring.new_empty(*ring.shape[:3], len(owner), ring.shape[4])
    scratch[:, :, :, old] = ring[:, :, :, old_slots]
    keys = {FULL: Keys(*on_device[:3]), SLIDING: Keys(*on_device[3:])}
    logits = step(
        tokens, positions, wanted, keys, {FULL: pools.tensors[FULL][:, :, None], SLIDING: scratch[:, :, None]}
    )
    ring[:, :, :, kept_slots] = scratch[:, :, :, kept]
    return logits[0]


def prefill(step: Step, pools: Pools, request: Request) -> Tensor:
    """Fill the cache, and return the logits [B, vocabulary] after each row's last token."""
    if request.past:
        pools.read_from(request.cache, request.padding)
    indices = torch.arange(request.past, request.width) - request.padding[:, None]
    real = torch.where(indices >= 0)
    last = real[1] == indices.shape[1] - 1
    flat = real[0], indices[real], request.tokens[real].long(), request.positions[real].long(), last
    chunks = zip(*(tensor.split(CHUNK) for tensor in flat), strict=True)
    return torch.cat([_chunk(step, pools, *chunk[:4], torch.where(chunk[4])[0]) for chunk in chunks])

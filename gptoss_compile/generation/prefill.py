"""Running the prompts: their real tokens are packed end to end, so padding costs nothing, and taken in chunks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .pools import FULL, SLIDING, Pools
from .request import Request
from .step import Keys, Step

CHUNK = 8192  # Tokens. More would be little faster, and activations take about 150 kB for each.
Indices = NDArray[np.int64]  # The device waits while these tables are built, which takes torch several times as long.


def _chunk(
    step: Step,
    pools: Pools,
    rows: Indices,
    first: Indices,
    counts: Indices,
    tokens: Indices,
    positions: Indices,
    wanted: Indices,
) -> Tensor:
    """Each of `rows` has `counts` new tokens, from the index `first` on.

    A ring cannot hold a chunk, so sliding layers work in a scratch cache: each row's window, then its new tokens.
    """
    ring, window = pools.tensors[SLIDING], pools.slots[SLIDING]

    def spans(starts: Indices, lengths: Indices) -> Indices:
        return np.arange(lengths.sum()) + (starts + lengths - lengths.cumsum()).repeat(lengths)

    def moved(*arrays: Indices) -> tuple[Tensor, ...]:
        return torch.from_numpy(np.concatenate(arrays)).to(ring.device, non_blocking=True).split([*map(len, arrays)])

    history, latest = np.minimum(first, window - 1), np.minimum(counts, window)
    ends = (history + counts).cumsum()  # Of each row's part of the scratch cache.
    index, new = spans(first, counts), spans(ends - counts, counts)
    slots = index + (rows * pools.slots[FULL]).repeat(counts)
    ranges = slots, slots - index, slots + 1, new, new - np.minimum(index, window - 1), new + 1
    ids, places, *on_device = (x[None] for x in moved(tokens, positions, *ranges))
    last, old, old_slots, kept, kept_slots = moved(
        wanted,
        spans(ends - counts - history, history),
        pools.slot(SLIDING, rows.repeat(history), spans(first - history, history)),
        spans(ends - latest, latest),
        pools.slot(SLIDING, rows.repeat(latest), spans(first + counts - latest, latest)),
    )
    scratch = ring.new_empty(*ring.shape[:3], int(ends[-1]), ring.shape[4])
    scratch[:, :, :, old] = ring[:, :, :, old_slots]
    keys = {FULL: Keys(*on_device[:3]), SLIDING: Keys(*on_device[3:])}
    logits = step(ids, places, last, keys, {FULL: pools.tensors[FULL][:, :, None], SLIDING: scratch[:, :, None]})
    ring[:, :, :, kept_slots] = scratch[:, :, :, kept]
    return logits[0]


def prefill(step: Step, pools: Pools, request: Request) -> Tensor:
    """Fill the cache, and return the logits [B, vocabulary] after each row's last token."""
    if request.past:
        pools.read_from(request.cache, request.padding)
    padding = request.padding.numpy()
    real = np.arange(request.past, request.width) >= padding[:, None]
    tokens, positions = (x.long().numpy()[real] for x in (request.tokens, request.positions))
    ends, logits = real.sum(1).cumsum(), []  # Of each row, among the packed tokens.
    for start in range(0, len(tokens), CHUNK):
        chunk, edges = slice(start, start + CHUNK), np.append(0, ends).clip(start, start + CHUNK)
        (rows,) = np.diff(edges).nonzero()
        first = (request.width - padding - ends + edges[:-1])[rows]
        wanted = ends[(start < ends) & (ends <= start + CHUNK)] - start - 1
        logits.append(_chunk(step, pools, rows, first, np.diff(edges)[rows], tokens[chunk], positions[chunk], wanted))
    return torch.cat(logits)

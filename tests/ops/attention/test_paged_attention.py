from typing import NamedTuple

import pytest
import torch
from accuracy import assert_accurate, widened

from gptoss_compile.ops.attention.mask import Mask
from gptoss_compile.ops.attention.reference import reference
from gptoss_compile.ops.attention.table import NEVER, where_of

ops = torch.ops.gptoss
PAGE, ROW_SIZE, WINDOW, RING, SCALE = 12, 192, 17, 24, 0.3
SMALL, REAL = (6, 2, 16), (64, 8, 64)  # Heads, KV heads and their size.


class Sequence(NamedTuple):
    past: int
    new: int
    origin: int = 0
    stop: int = NEVER


DECODE = [Sequence(150, 1), Sequence(0, 1), Sequence(23, 1)]
MIXED = [Sequence(0, 43), Sequence(70, 1), Sequence(12, 1), Sequence(30, 25), Sequence(1, 1)]
PADDED = [Sequence(0, 20, 7), Sequence(0, 20, 0, 11), Sequence(40, 20, 45, 55)]


def draw(columns, device, dtype=torch.bfloat16, sizes=SMALL):
    """q, k and v for all of one sequence's columns."""
    heads, kv_heads, head = sizes
    return [torch.randn(1, n, columns, head, device=device).to(dtype) for n in (heads, kv_heads, kv_heads)]


class Cache:
    """Every slot that was not written holds NaN."""

    def __init__(self, like, rows, ring=0, paged=False, size=ROW_SIZE):
        _, kv_heads, _, head = like.shape
        self.ring, self.size, self.pages = ring, size, None
        self.pool = like.new_full((2, kv_heads, rows * size, head), torch.nan)
        if paged:  # As transformers lays it out.
            self.pool = self.pool.transpose(1, 2).contiguous().transpose(1, 2)
            self.pages = torch.randperm(rows * size // PAGE, device=like.device) * PAGE
        self.where = torch.tensor(where_of(*self.pool, 0 if paged else size), device=like.device)

    def row(self, number):
        return number if self.pages is None else number * self.size // PAGE

    def write(self, number, k, v, end):
        column = torch.arange(max(end - (self.ring or end), 0), end, device=k.device)
        slot = number * self.size + column % (self.ring or self.size)
        slot = slot if self.pages is None else self.pages[slot // PAGE] + slot % PAGE
        self.pool[:, :, slot] = torch.cat([k, v])[:, :, column]

    def arguments(self):
        return *self.pool, self.where, self.ring, self.pages, 0 if self.pages is None else PAGE

    def equals(self, other):
        return torch.equal(self.pool.nan_to_num(99), other.pool.nan_to_num(99))


def step(sequences, drawn, cache=None, filling=0):
    """The new tokens' q, k and v, and their table. Tokens that fill a bucket are each a sequence that is not kept."""
    table, parts = [], []
    for number, ((past, new, origin, stop), whole) in enumerate(zip(sequences, drawn, strict=True)):
        table += [(cache.row(number) if cache else 0, len(table), past, new, origin, stop)] * new
        parts.append([x[:, :, past : past + new] for x in whole])
    table += [(0, len(table) + token, 0, 0, 0, NEVER) for token in range(filling)]
    parts += [[x[:, :, :1] for x in drawn[0]]] * filling
    return [torch.cat(part, 2) for part in zip(*parts, strict=True)], torch.tensor(table, device=drawn[0][0].device)


def alone(sequence, window, q, k, v, sinks):
    column = torch.arange(k.shape[2], device=k.device)[None]
    mask = Mask(True, window, key_mask=(column >= sequence.origin) & (column < sequence.stop))
    return reference(q[:, :, sequence.past :], k, v, sinks, SCALE, mask)


def common_length(sequences):
    return sequences[0].new if len({sequence.new for sequence in sequences}) == 1 else 0


def check(device, sequences, layout, stores=False, invariant=False, filling=0, dtype=torch.bfloat16, sizes=SMALL):
    window, size = (
        WINDOW if "ring" in layout else None,
        max(ROW_SIZE, *(-(-sum(s[:2]) // PAGE) * PAGE for s in sequences)),
    )
    drawn = [draw(sequence.past + sequence.new, device, dtype, sizes) for sequence in sequences]
    sinks = torch.randn(sizes[0], device=device).to(dtype)
    cache, after = (Cache(drawn[0][1], len(drawn), RING if window else 0, "pages" in layout, size) for _ in range(2))
    after.pages = cache.pages
    for number, (sequence, (_, k, v)) in enumerate(zip(sequences, drawn, strict=True)):
        cache.write(number, k, v, sequence.past)
        after.write(number, k, v, sequence.past + sequence.new * stores)
    new, table = step(sequences, drawn, cache, filling)
    length = 0 if filling else common_length(sequences)
    out = ops._paged_attention(*new, sinks, SCALE, table, window, length, invariant, *cache.arguments(), stores)
    stock, exact = (
        torch.cat(
            [alone(s, window, *(x.to(kind) for x in (*d, sinks))) for s, d in zip(sequences, drawn, strict=True)], 2
        )
        for kind in (dtype, torch.float64)
    )
    assert_accurate(out[:, :, : exact.shape[2]], stock, exact)
    assert out.isfinite().all()
    assert cache.equals(after)


@pytest.mark.parametrize("layout", ["rows", "ring", "pages", "ring of pages"])
@pytest.mark.parametrize("sequences", [DECODE, MIXED, PADDED], ids=["decode", "mixed", "padded"])
def test_each_sequence_is_as_if_alone(device, sequences, layout):
    check(device, sequences, layout)


@pytest.mark.parametrize("layout", ["rows", "ring"])
@pytest.mark.parametrize("invariant", [False, True])
def test_it_stores_all_but_the_tokens_that_fill_a_bucket(device, layout, invariant):
    check(device, [Sequence(45, RING - WINDOW), Sequence(0, 2), Sequence(23, 1)], layout, True, invariant, filling=3)


@pytest.mark.parametrize("sequence", [Sequence(170, 1), Sequence(140, 3, 133), Sequence(0, 1)])
def test_one_sequence_is_split(device, sequence):
    check(device, [sequence], "rows", stores=True, dtype=torch.float32, sizes=(4, 2, 24))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["rows", "ring", "pages"])
@pytest.mark.parametrize(
    "sequences", [[Sequence(5000, 1)], DECODE * 20, MIXED, [Sequence(300, 1100)]], ids=["one", "many", "mixed", "long"]
)
def test_real_width(sequences, layout):
    stores = layout == "rows" or (layout == "ring" and common_length(sequences) == 1)
    check("cuda", sequences, layout, stores, sizes=REAL)


@pytest.mark.parametrize("ring", [0, RING])
def test_store_keeps_what_fits(device, ring):
    drawn = [draw(sequence.past + sequence.new, device) for sequence in MIXED]
    cache, after = (Cache(drawn[0][1], len(drawn), ring) for _ in range(2))
    for number, (sequence, (_, k, v)) in enumerate(zip(MIXED, drawn, strict=True)):
        cache.write(number, k, v, sequence.past)
        after.write(number, k, v, sequence.past + sequence.new)
    (_, k, v), table = step(MIXED, drawn, cache, filling=2)
    ops._store(k, v, table, *cache.arguments()[:4])
    assert cache.equals(after)


@pytest.mark.parametrize("window", [None, WINDOW])
def test_gradients_without_a_cache(device, window):
    """Two rows of 40 tokens: one is padded on the left, and the other packs two sequences."""
    sequences = [Sequence(0, 40, 7), Sequence(0, 15), Sequence(0, 25)]
    drawn, sinks = [draw(s.new, device, torch.float32) for s in sequences], torch.randn(SMALL[0], device=device)
    leaves = [x.requires_grad_() for x in (*drawn[0], *drawn[1], *drawn[2], sinks)]
    new, table = step(sequences, drawn)
    out = ops._paged_attention(*(torch.cat(x.chunk(2, 2)) for x in new), sinks, SCALE, table, window, 0, True)
    out = torch.cat(out.chunk(2), 2)
    exact = torch.cat([alone(s, window, *widened(*d, sinks)) for s, d in zip(sequences, drawn, strict=True)], 2)
    d_out = torch.randn_like(out)
    found = (out, *torch.autograd.grad(out, leaves, d_out))
    for ours, wide in zip(found, (exact, *torch.autograd.grad(exact, leaves, *widened(d_out))), strict=True):
        assert_accurate(ours, ours, wide)


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "ring"), [(None, 0), (128, 160)])
def test_invariant_bits_do_not_depend_on_the_batch_or_on_chunks(window, ring):
    count, sinks = 400, torch.randn(REAL[0], device="cuda").bfloat16()
    whole, other = (draw(count, "cuda", sizes=REAL) for _ in range(2))

    def attend(sequences, drawn, cache=None):
        new, table = step(sequences, drawn, cache)
        slots, stores = cache.arguments() if cache else (), bool(cache) and (not ring or len(table) <= ring - window)
        settings = SCALE, table, window, common_length(sequences), True
        out = ops._paged_attention(*new, sinks, *settings, *slots, stores=stores)
        if cache and not stores:
            ops._store(*new[1:], table, *slots[:4])
        return out[:, :, -sequences[-1].new :]

    expected = attend([Sequence(0, count)], [whole])
    assert torch.equal(attend([Sequence(0, 77), Sequence(0, count)], [other, whole]), expected)
    for padding in (0, 37):
        padded = [torch.cat([filler[:, :, :padding], x], 2) for filler, x in zip(other, whole, strict=True)]
        cache, past, parts = Cache(whole[1], 2, ring, size=512), 0, []
        for number, new in enumerate((padding + 131, 1, 1, 5, 190, 1, 70, 1)):
            parts.append(attend([Sequence(number, 1), Sequence(past, new, padding)], [other, padded], cache))
            past += new
        assert torch.equal(torch.cat(parts, 2)[:, :, padding:], expected), f"{padding=}"


def test_opcheck():
    drawn = [draw(3, "cpu", torch.float32)]
    cache = Cache(drawn[0][1], 1)
    cache.pool.zero_()
    new, table = step([Sequence(0, 3)], drawn, cache)
    slots = cache.pool[0].clone(), cache.pool[1].clone(), *cache.arguments()[2:]
    calls = {
        ops._paged_attention: (*new, torch.randn(SMALL[0]), SCALE, table, None, 3, False, *slots, True),
        ops._store: (*new[1:], table, *slots[:4]),
    }
    for op, args in calls.items():
        results = torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}

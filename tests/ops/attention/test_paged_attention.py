from typing import NamedTuple

import pytest
import torch
from accuracy import assert_accurate, widened

from gptoss_compile.ops.attention.mask import Mask
from gptoss_compile.ops.attention.reference import reference
from gptoss_compile.ops.attention.table import NEVER, NO_PAGE, PAGE_SIZE, kv_pointers_of

ops = torch.ops.gptoss
ROW_SIZE, WINDOW, SCALE = 192, 17, 0.3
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
    """Its pages are shuffled, and every slot that was not written holds NaN."""

    def __init__(self, like, rows, size=ROW_SIZE):
        (_, kv_heads, _, head), self.pages = like.shape, size // PAGE_SIZE
        self.pool = like.new_full((2, kv_heads, rows * size, head), torch.nan)
        self.block_table = torch.randperm(2 * rows * self.pages, device=like.device).int().view(-1, 2)[:, 1]
        self.block_table.copy_(self.block_table.argsort())

    def row(self, number):
        return number * self.pages

    def drop(self, number, start, stop):
        """The pages that lie wholly among these columns."""
        first, last = -(-start // PAGE_SIZE), max(stop, 0) // PAGE_SIZE
        self.block_table[self.row(number) + first : self.row(number) + last] = NO_PAGE

    def write(self, number, k, v, end):
        column = torch.arange(end, device=k.device)
        page = self.block_table[self.row(number) + column // PAGE_SIZE]
        column, page = column[page != NO_PAGE], page[page != NO_PAGE]
        self.pool[:, :, page * PAGE_SIZE + column % PAGE_SIZE] = torch.cat([k, v])[:, :, column]

    def arguments(self):
        return *self.pool, torch.tensor(kv_pointers_of(*self.pool), device=self.pool.device), self.block_table

    def equals(self, other):
        return torch.equal(self.pool.nan_to_num(99), other.pool.nan_to_num(99))


def step(sequences, drawn, cache=None, filling=0):
    """The new tokens' q, k and v, and their table. Tokens that fill a bucket are each a sequence that is not kept."""
    table, parts = [], []
    for number, ((past, new, origin, stop), whole) in enumerate(zip(sequences, drawn, strict=True)):
        table += [(cache.row(number) if cache else len(table), len(table), past, new, origin, stop)] * new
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


def check(device, sequences, window, stores=False, invariant=False, filling=0, dtype=torch.bfloat16, sizes=SMALL):
    size = max(ROW_SIZE, *(-(-sum(s[:2]) // PAGE_SIZE) * PAGE_SIZE for s in sequences))
    drawn = [draw(sequence.past + sequence.new, device, dtype, sizes) for sequence in sequences]
    sinks = torch.randn(sizes[0], device=device).to(dtype)
    cache, after = (Cache(drawn[0][1], len(drawn), size) for _ in range(2))
    after.block_table = cache.block_table
    for number, (sequence, (_, k, v)) in enumerate(zip(sequences, drawn, strict=True)):
        cache.drop(number, 0, sequence.past + 1 - (window or NEVER))
        cache.write(number, k, v, sequence.past)
        after.write(number, k, v, sequence.past + sequence.new * stores)
    new, table = step(sequences, drawn, cache, filling)
    length = common_length(sequences) if not filling or common_length(sequences) == 1 else 0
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


@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize("sequences", [DECODE, MIXED, PADDED], ids=["decode", "mixed", "padded"])
def test_each_sequence_is_as_if_alone(device, sequences, window):
    check(device, sequences, window)


@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize("invariant", [False, True])
def test_it_stores_all_but_the_tokens_that_fill_a_bucket(device, window, invariant):
    check(device, [*DECODE, Sequence(47, 1), Sequence(48, 1)], window, True, invariant, filling=3)


@pytest.mark.parametrize("sequence", [Sequence(170, 1), Sequence(140, 3, 133), Sequence(0, 1)])
def test_one_sequence_is_split(device, sequence):
    check(device, [sequence], None, stores=sequence.new == 1, dtype=torch.float32, sizes=(4, 2, 24))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize(
    "sequences", [[Sequence(5000, 1)], DECODE * 20, MIXED, [Sequence(300, 1100)]], ids=["one", "many", "mixed", "long"]
)
def test_real_width(sequences, window):
    check("cuda", sequences, window, common_length(sequences) == 1, sizes=REAL)


def test_store_skips_the_columns_that_have_no_page(device):
    drawn = [draw(sequence.past + sequence.new, device) for sequence in MIXED]
    cache, after = (Cache(drawn[0][1], len(drawn)) for _ in range(2))
    after.block_table = cache.block_table
    cache.drop(0, 16, 32)
    for number, (sequence, (_, k, v)) in enumerate(zip(MIXED, drawn, strict=True)):
        cache.write(number, k, v, sequence.past)
        after.write(number, k, v, sequence.past + sequence.new)
    (_, k, v), table = step(MIXED, drawn, cache, filling=2)
    ops._store(k, v, table, *cache.arguments())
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
@pytest.mark.parametrize("window", [None, 128])
def test_invariant_bits_do_not_depend_on_the_batch_or_on_chunks(window):
    count, sinks = 400, torch.randn(REAL[0], device="cuda").bfloat16()
    whole, other = (draw(count, "cuda", sizes=REAL) for _ in range(2))

    def attend(sequences, drawn, cache=None):
        new, table = step(sequences, drawn, cache)
        slots, stores = cache.arguments() if cache else (), bool(cache) and common_length(sequences) == 1
        settings = SCALE, table, window, common_length(sequences), True
        out = ops._paged_attention(*new, sinks, *settings, *slots, stores=stores)
        if cache and not stores:
            ops._store(*new[1:], table, *slots)
        return out[:, :, -sequences[-1].new :]

    expected = attend([Sequence(0, count)], [whole])
    assert torch.equal(attend([Sequence(0, 77), Sequence(0, count)], [other, whole]), expected)
    for padding in (0, 37):
        padded = [torch.cat([filler[:, :, :padding], x], 2) for filler, x in zip(other, whole, strict=True)]
        cache, past, parts = Cache(whole[1], 2, size=512), 0, []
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
        ops._paged_attention: (*new, torch.randn(SMALL[0]), SCALE, table, None, 3, False, *slots, False),
        ops._store: (*new[1:], table, *slots),
    }
    for op, args in calls.items():
        results = torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}

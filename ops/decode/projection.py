"""Dense projections of a few tokens, alone and with RoPE and the cache write after them."""

import triton
import triton.language as tl

from ..launch import follow
from ..warp import COLUMNS, ROWS, load_16_bytes, mma, pin_loads, stream_16_bytes


@triton.jit
def _lone(X: tl.tensor, Rows: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr) -> tl.tensor:
    k, weights = tl.arange(0, DEPTH)[None, :], ()
    for done in tl.static_range(0, K, DEPTH):
        weights += (tl.load(Rows[:, None] + done + k, k < K - done, 0.0, eviction_policy="evict_first"),)
    follow(OVERLAP, EARLY=True)
    products = tl.zeros((Rows.shape[0], DEPTH), tl.float32)
    for step in tl.static_range(len(weights)):
        x = tl.load(X + step * DEPTH + k, k < K - step * DEPTH, 0.0)
        products += weights[step].to(tl.float32) * x.to(tl.float32)
    return tl.sum(products, 1)[None, :]


@triton.jit
def _few(
    X: tl.tensor,
    Upper: tl.tensor,
    Lower: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """Each thread streams two rows through registers, as the few-token expert kernels do. Warps split the inputs."""
    SPAN: tl.constexpr = TILES.warps * 32  # Threads, and inputs in a step.
    WORDS: tl.constexpr = tl.pointer_type(tl.int32)
    STEPS: tl.constexpr = (K + SPAN - 1) // SPAN
    AHEAD: tl.constexpr = min(TILES.stages, STEPS)
    thread = tl.arange(0, SPAN)
    k, token = thread // 32 * 32 + thread % 4 * 8, thread % 32 // 4
    zero = tl.zeros((SPAN,), tl.float32)
    weights, inputs, sums = (), (), (zero, zero, zero, zero)
    for step in tl.static_range(STEPS + AHEAD):
        if step < STEPS:
            at = tl.minimum(k + step * SPAN, K - 8)
            upper = stream_16_bytes((Upper + at).to(WORDS), TILES.ptx)
            weights += ((upper, stream_16_bytes((Lower + at).to(WORDS), TILES.ptx)),)
        if step == AHEAD - 1:
            follow(OVERLAP, EARLY=True)
        if step >= AHEAD - 1:
            for due in tl.static_range(len(inputs), min(step + 1, STEPS)):
                Pairs = (X + token * K + tl.minimum(k + due * SPAN, K - 8)).to(WORDS)
                inputs += (load_16_bytes(Pairs, token < tokens, TILES.ptx),)
        if step >= AHEAD:
            pin_loads(TILES.ptx)
            a, x = weights[step - AHEAD], ()
            for word in tl.static_range(4):
                x += (tl.where(k < K - (step - AHEAD) * SPAN, inputs[step - AHEAD][word], 0),)
            sums = mma((a[0][0], a[1][0], a[0][1], a[1][1]), (x[0], x[1]), sums, TILES.ptx)
            sums = mma((a[0][2], a[1][2], a[0][3], a[1][3]), (x[2], x[3]), sums, TILES.ptx)
    both = tl.join(tl.join(sums[0], sums[1]), tl.join(sums[2], sums[3]))
    return tl.sum(both.reshape(TILES.warps, ROWS // 2, COLUMNS, 2), 0).permute(1, 0, 2).reshape(COLUMNS, ROWS)


@triton.jit
def _row(rows: tl.tuple, n: tl.tensor) -> tl.tensor:
    """A program's rows come in pairs: `rows` is the first, the step between pairs, the gap inside one, and the last."""
    return tl.minimum(rows[0] + n // 2 * rows[1] + n % 2 * rows[2], rows[3]).to(tl.int64)


@triton.jit
def _project(
    X: tl.tensor,
    Weight: tl.tensor,
    Bias: tl.tensor,
    rows: tl.tuple,
    tokens: tl.tensor,
    K: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """A program's outputs in fp32: [TILES.tokens, TILES.rows]. This calls `follow`.

    Weights are loaded while the kernel before still runs, so they must be parameters, which it does not write.
    """
    row = _row(rows, tl.arange(0, TILES.rows))
    bias = 0.0 if Bias is None else tl.load(Bias + row)[None, :]
    if TILES.tokens == 1:
        total = _lone(X, Weight + row * K, K, TILES.depth, OVERLAP)
    elif TILES.tokens == COLUMNS:
        n = tl.arange(0, TILES.warps * 32) % 32 // 4 * 2
        total = _few(X, Weight + _row(rows, n) * K, Weight + _row(rows, n + 1) * K, tokens, K, TILES, OVERLAP)
    else:
        follow(OVERLAP, EARLY=True)
        k = tl.arange(0, TILES.depth)[None, :]
        Weight += row[:, None] * K + k
        X += tl.minimum(tl.arange(0, TILES.tokens), tokens - 1)[:, None] * K + k
        transposed = tl.zeros((Weight.shape[0], X.shape[0]), tl.float32)
        for done in range(0, K, TILES.depth):
            weight, x = tl.load(Weight + done, k < K - done, 0.0), tl.load(X + done, k < K - done, 0.0)
            transposed = tl.dot(weight, x.T, transposed, input_precision=TILES.precision)
        total = transposed.T
    return total + bias


@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    X: tl.tensor,
    Weight: tl.tensor,
    Bias: tl.tensor,
    Out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first = tl.program_id(0) * TILES.rows
    rows, token = first + tl.arange(0, TILES.rows), tl.arange(0, TILES.tokens)
    total = _project(X, Weight, Bias, (first, 2, 1, N - 1), tokens, K, TILES, OVERLAP)
    tl.store(Out + token[:, None] * N + rows[None, :], total, (token < tokens)[:, None] & (rows < N)[None, :])


@triton.jit
def _rotate_and_store(
    first: tl.tensor,
    second: tl.tensor,
    part: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    d: tl.tensor,
    wanted: tl.tensor,
    targets: tl.tuple,
    length: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    """Elements d and d + HEAD/2 of a head of q (part 0), k (1) or v (2), rotated unless of v, go to their place."""
    Cos, Sin, Slots, Q, Keys, Values, cache_strides = targets
    cos = tl.where(part < 2, tl.load(Cos + token * (HEAD // 2) + d, wanted).to(tl.float32), 1.0)
    sin = tl.where(part < 2, tl.load(Sin + token * (HEAD // 2) + d, wanted).to(tl.float32), 0.0)
    slot = tl.load(Slots + token)
    in_cache = token // length * cache_strides[0] + head.to(tl.int64) * cache_strides[1] + slot * HEAD
    at = tl.where(part == 0, (token * HEADS + head) * HEAD, in_cache) + d
    Target = tl.where(part == 0, Q, tl.where(part == 1, Keys, Values))
    tl.store(Target + at, first * cos - second * sin, wanted)
    tl.store(Target + at + HEAD // 2, second * cos + first * sin, wanted)


@triton.jit(do_not_specialize=["length", "tokens"], do_not_specialize_on_alignment=["Slots"])
def qkv_kernel(
    X: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    Cos: tl.tensor,
    Sin: tl.tensor,
    Slots: tl.tensor,
    Q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    cache_strides: tl.tuple,
    length: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    K: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a few of one head's rotation pairs."""
    PAIRS: tl.constexpr = TILES.rows // 2
    head, first = tl.program_id(1), tl.program_id(0) * PAIRS
    part = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    head -= tl.where(part == 0, 0, HEADS + (part - 1) * KV_HEADS)
    Weight = tl.multiple_of(tl.where(part == 0, weights[0], tl.where(part == 1, weights[1], weights[2])), 16)
    Bias = None if biases is None else tl.where(part == 0, biases[0], tl.where(part == 1, biases[1], biases[2]))
    rows, m = (head * HEAD + first, 1, HEAD // 2, (head + 1) * HEAD - 1), tl.arange(0, TILES.tokens)
    low, high = _project(X, Weight, Bias, rows, tokens, K, TILES, OVERLAP).reshape(TILES.tokens, PAIRS, 2).split()
    token = tl.minimum(m, tokens - 1)
    d = first + tl.arange(0, PAIRS)[None, :]
    targets = (Cos, Sin, Slots, Q, Keys, Values, cache_strides)
    wanted = (m < tokens)[:, None]
    _rotate_and_store(low, high, part, token.to(tl.int64)[:, None], head, d, wanted, targets, length, HEADS, HEAD)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["Slots"])
def rope_store_kernel(
    Cos: tl.tensor,
    Sin: tl.tensor,
    Slots: tl.tensor,
    Q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    cache_strides: tl.tuple,
    sources: tl.tuple,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a token."""
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, triton.next_power_of_2(HEAD // 2))[None, :]
    targets = (Cos, Sin, Slots, Q, Keys, Values, cache_strides)
    follow(OVERLAP, EARLY=True)
    for part in tl.static_range(3):
        head = tl.arange(0, triton.next_power_of_2(KV_HEADS if part else HEADS))[:, None]
        wanted = (head < (KV_HEADS if part else HEADS)) & (d < HEAD // 2)
        Source = sources[part] + (token * (KV_HEADS if part else HEADS) + head) * HEAD + d
        low, high = tl.load(Source, wanted).to(tl.float32), tl.load(Source + HEAD // 2, wanted).to(tl.float32)
        which = tl.full((), part, tl.int32)
        _rotate_and_store(low, high, which, token + 0 * head, head, d, wanted, targets, length, HEADS, HEAD)

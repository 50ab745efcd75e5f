"""Dense projections, alone and as q, k and v with RoPE after them. `TILES` is a `kernels.Tiles`."""

import triton
import triton.language as tl

from ..launch import prefetch, prefetch_lines, wait_for_previous
from ..warp import COLUMNS, ROWS, load_16_bytes, mma, pin_loads, stream_16_bytes
from .rope import rotate


@triton.jit
def _widen(weights: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """An int8 goes into the mantissa of 2^23, since converting it would take as long as reading it."""
    if weights.dtype == tl.int8 and PTX:
        raised = tl.inline_asm_elementwise(
            """{ .reg .b32 u; xor.b32 u, $4, 0x80808080;
            prmt.b32 $0, u, 0x4b000000, 0x7650; prmt.b32 $1, u, 0x4b000000, 0x7651;
            prmt.b32 $2, u, 0x4b000000, 0x7652; prmt.b32 $3, u, 0x4b000000, 0x7653; }""",
            "=r,=r,=r,=r,r",
            [weights],
            dtype=tl.float32,
            is_pure=True,
            pack=4,
        )
        return raised - (2.0**23 + 128)
    else:
        return weights.to(tl.float32)


@triton.jit
def _single(
    X: tl.tensor,
    Rows: tl.tensor,
    Gain: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """For one token. With a Gain it is normed too: the norm's factor can wait until the products are summed."""
    k, weights = tl.max_contiguous(tl.arange(0, DEPTH)[None, :], [1, 8]), ()  # Gives int8 the inputs' layout.
    for done in tl.static_range(0, K, DEPTH):
        weights += (tl.load(Rows[:, None] + done + k, k < K - done, 0, eviction_policy="evict_first"),)
    wait_for_previous(OVERLAP, EARLY=True)
    products, squares = tl.zeros((Rows.shape[0], DEPTH), tl.float32), tl.zeros((1, DEPTH), tl.float32)
    for step in tl.static_range(len(weights)):
        x = tl.load(X + step * DEPTH + k, k < K - step * DEPTH, 0.0).to(tl.float32)
        if Gain is not None:
            squares += x * x
            x *= tl.load(Gain + step * DEPTH + k, k < K - step * DEPTH, 0.0).to(tl.float32)
        products += _widen(weights[step], PTX) * x
    total = tl.sum(products, 1)
    if Gain is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / K + eps)
    return total[None, :]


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
            wait_for_previous(OVERLAP, EARLY=True)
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
def _tiled(
    X: tl.tensor, Rows: tl.tensor, token: tl.tensor, K: tl.constexpr, TILES: tl.constexpr, OVERLAP: tl.constexpr
) -> tl.tensor:
    """The inputs are summed in order into one accumulator, which gives the same bits for every size of tile."""
    OUTPUTS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    wait_for_previous(OVERLAP, EARLY=True)
    k = tl.arange(0, TILES.depth)[None, :]
    Weights, Inputs = Rows[:, None] + k, X + token[:, None] * K + k
    acc = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for done in range(0, K, TILES.depth):
        left = K - done if K % TILES.depth else TILES.depth
        weights, x = tl.load(Weights + done, k < left, 0), tl.load(Inputs + done, k < left, 0.0)
        acc = tl.dot(weights.to(x.dtype), x.T, acc, input_precision=TILES.precision)
    return acc.T


@triton.jit
def _row(n: tl.tensor, first: tl.tensor, last: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """A program's nth row. With a GAP, rows come in pairs that lie so far apart."""
    return tl.minimum(first + (n // 2 + n % 2 * GAP if GAP else n), last).to(tl.int64)


@triton.jit
def _project(
    X: tl.tensor,
    Weight: tl.tensor,
    Bias: tl.tensor,
    Scales: tl.tensor,
    Narrow: tl.tensor,
    Up: tl.tensor,
    scaling: tl.tensor,
    Gain: tl.tensor,
    eps: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    GAP: tl.constexpr,
    K: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """A program's outputs in fp32: [TILES.tokens, TILES.rows]. This calls `wait_for_previous`.

    Weights are loaded while the kernel before still runs, so no kernel of ours may have written them.
    """
    RANK: tl.constexpr = TILES.rank
    if TILES.prefetch:
        RUNS: tl.constexpr = 2 if GAP else 1
        for run in tl.static_range(RUNS):
            count = tl.where(first_token == 0, tl.minimum(TILES.rows // RUNS, last + 1 - first), 0)
            prefetch(Weight + (first + run * GAP).to(tl.int64) * K, count * K, OVERLAP)
    row = _row(tl.arange(0, TILES.rows), first, last, GAP)
    token = tl.minimum(first_token + tl.arange(0, TILES.tokens), tokens - 1).to(tl.int64)
    bias = 0.0 if Bias is None else tl.load(Bias + row).to(tl.float32)[None, :]
    scales = 1.0 if Scales is None else tl.load(Scales + row).to(tl.float32)[None, :]
    if Up is not None:
        prefetch_lines(Up + row * RANK, (row >= 0) & (scaling != 0), OVERLAP)
    if TILES.tokens == 1:
        total = _single(X, Weight + row * K, Gain, eps, K, TILES.depth, TILES.ptx, OVERLAP)
    elif TILES.tokens == COLUMNS:
        n = tl.arange(0, TILES.warps * 32) % 32 // 4 * 2
        Upper, Lower = Weight + _row(n, first, last, GAP) * K, Weight + _row(n + 1, first, last, GAP) * K
        total = _few(X, Upper, Lower, tokens, K, TILES, OVERLAP)
    else:
        total = _tiled(X, Weight + row * K, token, K, TILES, OVERLAP)
    total = total + bias if Scales is None else tl.fma(total, scales, tl.zeros_like(total) + bias)
    if Up is not None:
        for rank in tl.static_range(RANK):
            narrow = tl.load(Narrow + token * RANK + rank, scaling != 0, 0.0) * scaling
            total += narrow[:, None] * tl.load(Up + row * RANK + rank, scaling != 0, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    X: tl.tensor,
    layer: tl.tuple,
    Out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Programs that share weights run together, because the head's are far larger than L2."""
    token_tiles = tl.cdiv(tokens, TILES.tokens) if TILES.tokens > COLUMNS else 1
    first = tl.program_id(0) // token_tiles * TILES.rows
    first_token = tl.program_id(0) % token_tiles * TILES.tokens
    total = _project(X, *layer, None, 0.0, first, N - 1, first_token, tokens, 0, K, TILES, OVERLAP)
    row, token = first + tl.arange(0, TILES.rows), (first_token + tl.arange(0, TILES.tokens)).to(tl.int64)
    tl.store(Out + token[:, None] * N + row[None, :], total, (token < tokens)[:, None] & (row < N)[None, :])


@triton.jit
def _pick(part: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor) -> tl.tensor:
    return tl.where(part == 0, q, tl.where(part == 1, k, v))


@triton.jit(do_not_specialize=["angles", "tokens"])
def qkv_kernel(
    X: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    Gain: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    Q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    K: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a few of one head's rotation pairs. `q`, `k` and `v` are each a `kernels.Layer`."""
    PAIRS: tl.constexpr = TILES.rows // 2
    head, first = tl.program_id(1), tl.program_id(0) * PAIRS
    if Gain is not None:
        prefetch(Gain, tl.where(head + first == 0, K, 0), OVERLAP)
    part = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    head -= tl.where(part == 0, 0, HEADS + (part - 1) * KV_HEADS)
    Weight = tl.multiple_of(_pick(part, q.weight, k.weight, v.weight), 16)
    Bias = None if q.bias is None else _pick(part, q.bias, k.bias, v.bias)
    Scales = None if q.scales is None else _pick(part, q.scales, k.scales, v.scales)
    Narrow = None if q.up is None else _pick(part, q.narrow, k.narrow, v.narrow)
    Up = None if q.up is None else _pick(part, q.up, k.up, v.up)
    first_token = tl.program_id(2) * TILES.tokens
    m, top = first_token + tl.arange(0, TILES.tokens), head * HEAD
    token = tl.minimum(m, tokens - 1).to(tl.int64)
    total = _project(
        X, Weight, Bias, Scales, Narrow, Up, _pick(part, q.scaling, k.scaling, v.scaling), Gain, eps,
        top + first, top + HEAD - 1, first_token, tokens, HEAD // 2, K, TILES, OVERLAP,
    )  # fmt: skip
    low, high = total.to(Q.dtype.element_ty).reshape(TILES.tokens, PAIRS, 2).split()
    d = first + tl.arange(0, PAIRS)[None, :]
    angle = (token.to(tl.int32) % angles)[:, None] * (HEAD // 2) + d
    rotated_low, rotated_high = rotate(low, high, tl.load(Cos + angle), tl.load(Sin + angle))
    Out = _pick(part, Q, Keys, Values) + token[:, None] * tl.where(part == 0, HEADS * HEAD, KV_HEADS * HEAD) + top + d
    tl.store(Out, tl.where(part < 2, rotated_low, low.to(tl.float32)), (m < tokens)[:, None])
    tl.store(Out + HEAD // 2, tl.where(part < 2, rotated_high, high.to(tl.float32)), (m < tokens)[:, None])


@triton.jit
def narrow_kernel(
    X: tl.tensor,
    downs: tl.tuple,
    Gain: tl.tensor,
    eps: tl.tensor,
    Narrow: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """LoRA's first product, for up to three adapters: Narrow is [adapters, tokens, rank]."""
    rank, token, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if Gain is not None:
        prefetch(Gain, tl.where(rank + part == 0, K, 0), OVERLAP)
    Down = tl.multiple_of(_pick(part, downs[0], downs[1], downs[2]), 16)
    total = _single(X + token * K, Down + rank * K + tl.arange(0, 1), Gain, eps, K, DEPTH, False, OVERLAP)
    tl.store(Narrow + (part * tl.num_programs(1) + token) * tl.num_programs(0) + rank, tl.sum(total))

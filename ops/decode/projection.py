"""Dense projections of a few tokens, alone and with RoPE and the cache write after them."""

import triton
import triton.language as tl

from ..launch import follow, prefetch


@triton.jit
def _project(
    X: tl.tensor,
    Weight: tl.tensor,
    Bias: tl.tensor,
    rows: tl.tensor,
    token: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """The outputs `rows` of the tokens `token`, in fp32: [tokens, rows]. Both must be in bounds. This calls `follow`.

    If `EARLY`, a lone token's weights are loaded while the kernel before still runs, so that one must not write them.
    """
    k = tl.arange(0, BLOCK_K)[None, :]
    Weight += rows.to(tl.int64)[:, None] * K + k
    X += token[:, None] * K + k
    bias = 0.0 if Bias is None else tl.load(Bias + rows)[None, :]
    if token.shape[0] == 1:
        if not EARLY:
            follow(OVERLAP, EARLY=True)
        weights = ()
        for done in tl.static_range(0, K, BLOCK_K):
            weights += (tl.load(Weight + done, k < K - done, 0.0, eviction_policy="evict_first"),)
        if EARLY:
            follow(OVERLAP, EARLY=True)
        products = tl.zeros((rows.shape[0], BLOCK_K), tl.float32)
        for step in tl.static_range(len(weights)):
            x = tl.load(X + step * BLOCK_K, k < K - step * BLOCK_K, 0.0)
            products += weights[step].to(tl.float32) * x.to(tl.float32)
        total = tl.sum(products, 1)[None, :]
    else:
        follow(OVERLAP, EARLY=True)
        transposed = tl.zeros((rows.shape[0], token.shape[0]), tl.float32)
        for done in range(0, K, BLOCK_K):
            weight, x = tl.load(Weight + done, k < K - done, 0.0), tl.load(X + done, k < K - done, 0.0)
            transposed = tl.dot(weight, x.T, transposed, input_precision=PRECISION)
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
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_N
    rows, token = first + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    if PREFETCH == 1:
        prefetch(Weight + first.to(tl.int64) * K, tl.minimum(N - first, BLOCK_N) * K, OVERLAP)
    total = _project(X, Weight, Bias, tl.minimum(rows, N - 1), tl.minimum(token, tokens - 1), K, BLOCK_K, PRECISION, PREFETCH == 2, OVERLAP)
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
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes BLOCK_N / 2 of one head's rotation pairs."""
    PAIRS: tl.constexpr = BLOCK_N // 2
    head, first = tl.program_id(1), tl.program_id(0) * PAIRS
    part = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    head -= tl.where(part == 0, 0, HEADS + (part - 1) * KV_HEADS)
    Weight = tl.multiple_of(tl.where(part == 0, weights[0], tl.where(part == 1, weights[1], weights[2])), 16)
    Bias = None if biases is None else tl.where(part == 0, biases[0], tl.where(part == 1, biases[1], biases[2]))
    if PREFETCH == 1:
        prefetch(Weight + (head * HEAD + first) * K, PAIRS * K, OVERLAP)
        prefetch(Weight + (head * HEAD + first + HEAD // 2) * K, PAIRS * K, OVERLAP)
    n, m = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    rows, token = head * HEAD + first + n // 2 + n % 2 * (HEAD // 2), tl.minimum(m, tokens - 1)
    low, high = _project(X, Weight, Bias, rows, token, K, BLOCK_K, PRECISION, PREFETCH == 2, OVERLAP).reshape(BLOCK_M, PAIRS, 2).split()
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

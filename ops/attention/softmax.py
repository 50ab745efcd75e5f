"""The pieces that the attention kernels share: key ranges, masked scores and the online softmax, in base 2."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # Stands in for a running maximum of -inf, whose differences would be NaN.
NO_KEY = tl.constexpr(2**31 - 1)


@triton.jit
def key_range(
    Start: tl.tensor,
    End: tl.tensor,
    batch: tl.tensor,
    query: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each query's first key and one past its last. `query` must be in bounds."""
    diagonal = keys - queries + query + 1
    start = tl.maximum(diagonal - window, 0)
    end = diagonal if CAUSAL else tl.zeros_like(diagonal) + keys
    if Start is not None:
        start = tl.maximum(start, tl.minimum(tl.load(Start + batch * queries + query), keys)).to(tl.int32)
    if End is not None:
        end = tl.minimum(end, tl.maximum(tl.load(End + batch * queries + query), 0)).to(tl.int32)
    return start, end


@triton.jit
def load_vectors(Vectors: tl.tensor, wanted: tl.tensor, HEAD: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """A head's vector from each pointer, and zeros for those not wanted: an unread cache slot may hold NaN."""
    d = tl.arange(0, BLOCK_D)
    if HEAD == BLOCK_D:
        return tl.load(Vectors[:, None] + d[None, :], wanted[:, None], 0.0)
    else:
        return tl.load(Vectors[:, None] + d[None, :], wanted[:, None] & (d < HEAD)[None, :], 0.0)


@triton.jit
def store_vectors(Vectors: tl.tensor, vectors: tl.tensor, wanted: tl.tensor, HEAD: tl.constexpr) -> None:
    d = tl.arange(0, vectors.shape[1])
    tl.store(Vectors[:, None] + d[None, :], vectors, wanted[:, None] & (d < HEAD)[None, :])


@triton.jit
def readable(KeyMask: tl.tensor, row: tl.tensor, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    wanted = key < end
    if KeyMask is not None:
        wanted &= tl.load(KeyMask + row + key, wanted, 0) != 0
    return wanted


@triton.jit
def mask_scores(
    scores: tl.tensor, visible: tl.tensor, Bias: tl.tensor, rows: tl.tensor, key: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    if Bias is not None:
        bias = tl.load(Bias + rows[:, None] + key.to(tl.int64)[None, :] * stride, visible, 0.0).to(tl.float32)
        scores += tl.maximum(bias, 2 * LOWEST) * LOG2E
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def accumulate(
    scores: tl.tensor,
    scale: tl.tensor,
    v: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one tile of keys into the running maximum, sum and output. `scale` is positive and not yet applied."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    shrink = tl.exp2(row_max - new_max)
    row_sum = row_sum * shrink + tl.sum(weights, 1)
    acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], input_precision=PRECISION)
    return new_max, row_sum, acc


@triton.jit
def attend_tile(
    q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    wanted: tl.tensor,
    visible: tl.tensor,
    Bias: tl.tensor,
    bias_at: tl.tuple,
    scale: tl.tensor,
    state: tl.tuple,
    HEAD: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The inner loop of every forward kernel. Keys and Values point at each key's vector, wherever its cache has it.

    `bias_at` holds `mask_scores`' last arguments. `state` is the running maximum, sum and output.
    """
    k, v = load_vectors(Keys, wanted, HEAD, q.shape[1]), load_vectors(Values, wanted, HEAD, q.shape[1])
    scores = tl.dot(q, k.T, input_precision=PRECISION)
    if Bias is not None:
        return accumulate(mask_scores(scores * scale, visible, Bias, *bias_at), 1.0, v, *state, PRECISION)
    else:
        return accumulate(tl.where(visible, scores, float("-inf")), scale, v, *state, PRECISION)


@triton.jit
def load_sinks(Sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(Sinks + head).to(tl.float32) * LOG2E, LOWEST)

"""Launch every kernel at sizes that fit no tile, and print the names of those that ran. It is for compute-sanitizer."""

import itertools

import torch
import triton

from gptoss_compile.ops import mxfp4

op = torch.ops.gptoss


def draw(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def integers(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, device="cuda", dtype=dtype)


def attention():
    for queries, keys, head in ((1, 333, 24), (3, 7, 64), (131, 197, 24), (67, 259, 64)):
        q, k, v, sinks = draw(3, 6, queries, head), draw(3, 2, keys, head), draw(3, 2, keys, head), draw(6)
        start, end = integers(keys + 18, 2, 3, queries) - 9
        for mask in ({}, {"window": 37}, {"key_start": start, "key_end": end, "key_mask": integers(9, 3, keys) > 0}):
            out = op.sink_attention(q.requires_grad_(queries == 131), k, v, sinks, **mask)
            if out.requires_grad:
                out.backward(torch.ones_like(out))


def paged_attention():
    for tokens, window in itertools.product((5, 71), (None, 21)):
        new, cache, first = draw(1, 2, tokens, 24), draw(48, 2, 24), integers(1, tokens)
        tables = torch.arange(0, 48, 16, device="cuda"), first, first + 47, first
        op._paged_attention(draw(1, 6, tokens, 24), new, new, draw(6), 0.2, cache, cache, *tables, 16, window)


def experts():
    def projection(n, k):
        scales = mxfp4.kernel_layout(integers(3, 5, n, k // 32, dtype=torch.uint8) + 123)
        return integers(256, 5, n, k // 32, 16, dtype=torch.uint8), scales, draw(5, n)

    for tokens in (1, 3, 19, 101, 397):
        x, indices = draw(tokens, 96).requires_grad_(tokens == 101), integers(7, tokens, 3) - 1
        out = op.mxfp4_moe(x, indices, draw(tokens, 3), *projection(320, 96), *projection(96, 160), 1.702, 7.0)
        if out.requires_grad:
            out.backward(torch.ones_like(out))


def dense():
    for width in (97, 8197):
        op.add_rms_norm(draw(3, width), draw(3, width), draw(width), 1e-5)
    for tokens in (1, 3, 11, 37):
        x, angles, cache = draw(1, tokens, 104), draw(1, tokens, 24), draw(1, 1, 37, 48)
        weights, slots = [draw(n, 104) for n in (144, 48, 48)], torch.arange(37 - tokens, 37, device="cuda")[None]
        op._linear(x, draw(51, 104), draw(51))
        op._qkv_rope_store(x, weights, [draw(len(w)) for w in weights], angles, angles, cache, cache.clone(), slots)
        op._rope_store(*(draw(1, tokens, len(w)) for w in weights), angles, angles, cache, cache.clone(), slots)
        op._norm_route(x, x, draw(104), 1e-5, draw(7, 104), draw(7), 3)
    op._linear_loss(draw(13, 104).requires_grad_(), draw(99, 104), integers(99, 13), -100)[0].sum().backward()


def main():
    names = set()
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: names.add(launch.get()["name"]))
    for part in (attention, paged_attention, experts, dense):
        part()
    torch.cuda.synchronize()
    print(*sorted(names), sep="\n")


if __name__ == "__main__":
    main()

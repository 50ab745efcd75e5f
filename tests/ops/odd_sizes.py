"""Launch every kernel at sizes that fit no tile, and print the names of those that ran. It is for compute-sanitizer."""

import itertools

import torch
import triton

from gptoss_compile.ops import host, mxfp4
from gptoss_compile.ops.attention.table import NEVER, PAGE_SIZE, kv_pointers_of
from gptoss_compile.ops.moe.weight_gradient import add_weight_gradient
from gptoss_compile.ops.sampling import Draw, choose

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
    for tokens, window in itertools.product((1, 71), (None, 21)):
        size = 47 + tokens
        q, new, keys, values = draw(1, 6, tokens, 24), draw(1, 2, tokens, 24), draw(2, size, 24), draw(2, size, 24)
        table = torch.tensor([[0, 0, 47, tokens, 3, NEVER]] * tokens, device="cuda")
        block_table = torch.arange(-(-size // PAGE_SIZE), device="cuda").int()
        pages = keys, values, torch.tensor(kv_pointers_of(keys, values), device="cuda"), block_table
        op._paged_attention(q, new, new, draw(6), 0.2, table, window, tokens, False, *pages, tokens == 1)
        op._store(new, new, table, *pages)
    choose(draw(3, 5001), Draw(*(draw(3, size).float().abs() for size in (5001, 1, 1, 1)), table[:3, :1]))


def experts():
    def projection(n, k):
        scales = mxfp4.kernel_layout(integers(3, 5, n, k // 32, dtype=torch.uint8) + 123)
        return integers(256, 5, n, k // 32, 16, dtype=torch.uint8), scales, draw(5, n)

    packed = *projection(320, 96), *projection(96, 160)
    factors = [draw(5, 96, 3), draw(5, 3, 320), draw(5, 160, 3), draw(5, 3, 96)]
    for tokens in (1, 2, 3, 11, 19, 29, 101, 181, 397, 1001):
        x, routes = draw(tokens, 96).requires_grad_(tokens == 101), (integers(7, tokens, 3) - 1, draw(tokens, 3))
        out = op._experts(x, *routes, *packed, 1.702, 7.0, x, factors, [1.0, 1.0], False)
        if out.requires_grad:
            out.backward(torch.ones_like(out))
    for width in (1568, 9248):  # The second is too wide for the streamed kernel.
        wide = [part.contiguous() for part in (*projection(64, width), *projection(width, 32))]
        op.mxfp4_moe(draw(3, width), integers(7, 3, 3) - 1, draw(3, 3), *wide, 1.702, 7.0)
    gradient = draw(5, 96, 320)
    add_weight_gradient(gradient, draw(7, 96), draw(21, 320), integers(7, 21) - 1)
    mxfp4.round_into(*packed[:2], gradient)
    moved = [host.on_host(part, part.device) for part in packed]
    op.mxfp4_moe(draw(1, 96), integers(7, 1, 3) - 1, draw(1, 3), *moved, 1.702, 7.0)


def dense():
    def adapted(n):
        return draw(n, 104), draw(n), None, draw(3, 104), draw(n, 3), 1.0

    for width in (97, 8197):
        op.add_rms_norm(draw(3, width), draw(3, width), draw(width), 1e-5)
    op._rms_norm(draw(3, 97).requires_grad_(), draw(97), 1e-5).sum().backward()
    for tokens in (1, 3, 11, 37, 67):
        x, angles, layers = draw(1, tokens, 104), draw(1, tokens, 24), zip(*map(adapted, (144, 48, 48)), strict=True)
        op._linear(x, integers(99, 51, 104, dtype=torch.int8), draw(51), draw(51), None, None, 0.0, 0.0, False)
        op._linear(x, *adapted(51), 0.0, False)
        op._qkv_rope(x, draw(104), 1e-5, angles, angles, *map(list, layers), 0.0, False)
        op._norm_route(x, x, draw(104), 1e-5, draw(7, 104), draw(7), 3, False)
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

"""Compile every kernel for a GPU that need not be here, and print each one's shared memory: compile_for.py TARGET

The ops run on CPU tensors of gpt-oss's width, with launches turned into compilations.
"""

import functools
import importlib
import pkgutil
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from gptoss_compile import ops
from gptoss_compile.ops.target import Target

op = torch.ops.gptoss
WIDTH = 2880


class Driver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = self.get_current_stream = lambda *_: 0


def compile_instead(kernel, *args, grid, warmup, run=triton.JITFunction.run, **options):
    print(kernel.__name__, run(kernel, *args, grid=grid, warmup=True, **options).metadata.shared)


def pretend(name):
    capability = int(name.removeprefix("sm_")) if name.startswith("sm_") else 0
    triton.runtime.driver.set_active(
        Driver(GPUTarget("cuda", capability, 32) if capability else GPUTarget("hip", name, 64))
    )
    triton.JITFunction.run = functools.partialmethod(compile_instead)
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    for module in modules:
        module.has_kernels, module.target_of = lambda _: True, lambda _: Target(capability, 100)


def run_ops(dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def packed(n):
        return (
            empty(32, n, WIDTH // 32, 16, dtype=torch.uint8),
            empty(32, WIDTH // 32, n, dtype=torch.uint8).mT,
            empty(32, n),
        )

    for tokens in (1, 8, 64, 512, 2048) if dtype == torch.bfloat16 else (64,):
        x, indices, experts = (
            empty(tokens, WIDTH),
            empty(tokens, 4, dtype=torch.int64),
            (*packed(2 * WIDTH), *packed(WIDTH)),
        )
        op.mxfp4_moe(x, indices, empty(tokens, 4), *experts, 1.702, 7.0)
        q, cache, slots = empty(1, tokens, 4096), empty(1, 8, 512, 64), empty(1, tokens, dtype=torch.int64)
        op.sink_attention(
            q.unflatten(2, (64, 64)).transpose(1, 2), cache, cache, empty(64), None, False, None, slots, slots
        )
        op.add_rms_norm(x, x, x[0], 1e-5)
        if tokens <= 64:
            weights, angles = [empty(n, WIDTH) for n in (4096, 512, 512)], empty(1, tokens, 32)
            op._qkv_rope_store(x[None], weights, [empty(len(w)) for w in weights], angles, angles, cache, cache, slots)
            op._rope_store(q, q[..., :512], q[..., :512], angles, angles, cache, cache, slots)
            pages, new, heads = empty(512, 8, 64), empty(1, 8, tokens, 64), q.unflatten(2, (64, 64)).transpose(1, 2)
            for window in (None, 128) if tokens == 64 else ():
                op._paged_attention(heads, new, new, empty(64), 0.1, pages, pages, *[slots[0]] * 4, 256, window)
            op._linear(q, empty(WIDTH, 4096), x[0])
            op._norm_route(x, x, x[0], 1e-5, empty(32, WIDTH), empty(32), 4)
        if tokens == 64:
            op._mxfp4_moe_backward(x, x, indices, empty(tokens, 4), experts, 1.702, 7.0)
            op._linear_loss(x.requires_grad_(), empty(99, WIDTH), slots[0].zero_(), -100)[0].sum().backward()
            wide = empty(1, 2, 64, 128).requires_grad_()
            op.sink_attention(wide, wide, wide, empty(2), key_mask=empty(1, 64, dtype=torch.bool)).sum().backward()


if __name__ == "__main__":
    pretend(sys.argv[1])
    for dtype in (torch.bfloat16, torch.float32) if sys.argv[1] in ("sm_89", "sm_90") else (torch.bfloat16,):
        run_ops(dtype)

"""Compile kernels for a GPU that need not be here: compile_for.py TARGET [all] [fp32] [PART...]

The ops run on CPU tensors of the 20b's sizes, with launches turned into compilations. It prints a line of JSON for each
kernel. By default it takes every kernel and its main branches, and with `all` every variant that the model does.
"""

import functools
import importlib
import itertools
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
import warnings

import torch
import triton
from hazards import has_hazard
from triton.backends.compiler import GPUTarget

from gptoss_compile import ops
from gptoss_compile.ops import sampling
from gptoss_compile.ops.target import Target

op = torch.ops.gptoss
WIDTH, EXPERTS, RANK = 2880, 32, 8
TOKENS = (1, 2, 8, 16, 32, 64, 512, 1024, 2048, 8192)
seen = set()


class Driver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = self.get_current_stream = lambda *_: 0


def resources(compiled):
    """Registers, bytes of them that spill, and how many bytes each kind of load from global memory takes."""
    if "cubin" not in compiled.asm:
        return {}
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        shown = ["-res-usage", *["-sass"] * ("wgmma" in compiled.asm["ptx"])]
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *shown, file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = compiled.asm["ptx"]
    copies = sorted({int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (\w+)", ptx)})
    vectors = len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", ptx))
    scalars = len(re.findall(r"ld\.global(?!\S*\.v\d)\S*\.b(?:8|16)", ptx))
    loads = {"copies": copies, "vectors": vectors, "scalars": scalars}
    return {"registers": registers, "spilled": spilled, "hazard": has_hazard(usage), **loads}


def compile_instead(kernel, *args, grid, warmup, run=triton.JITFunction.run, **options):
    compiled = run(kernel, *args, grid=grid, warmup=True, **options)
    if compiled.hash not in seen:
        seen.add(compiled.hash)
        shape = next((repr(arg) for arg in args if type(arg).__name__.endswith(("Shape", "Tiles"))), "")
        found = {"name": kernel.__name__, "shared": compiled.metadata.shared, **resources(compiled), "shape": shape}
        print(json.dumps(found), flush=True)


def pretend(name):
    capability = int(name.removeprefix("sm_")) if name.startswith("sm_") else 0
    triton.runtime.driver.set_active(
        Driver(GPUTarget("cuda", capability, 32) if capability else GPUTarget("hip", name, 64))
    )
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    target = Target(capability, 132, capability == 90)
    for module in modules:
        module.has_kernels, module.target_of = lambda _: True, lambda _: target


def empty(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def choose(every, some, *axes):
    return itertools.product(*axes) if every else some


def attention(every):
    for tokens in (1, 512):
        q, cache, bounds = empty(1, tokens, 64, 64).transpose(1, 2), empty(1, 8, 512, 64), integers(1, tokens)
        op.sink_attention(q, cache, cache, empty(64), None, False, None, bounds, bounds)
    op.sink_attention(q.requires_grad_(), cache, cache, empty(64), window=128).sum().backward()
    if every:
        wide = empty(1, 2, 64, 128).requires_grad_()
        op.sink_attention(wide, wide, wide, empty(2), key_mask=empty(1, 64, dtype=torch.bool)).sum().backward()


def paged(every):
    cache = empty(8, 512, 64), empty(8, 512, 64), integers(3), integers(9, 2).int()[:, 1]
    layouts = {
        "none": (None, ()),
        "full": (None, (*cache, True)),
        "sliding": (128, (*cache, True)),
        "full, read": (None, (*cache, False)),
        "sliding, read": (128, (*cache, False)),
    }
    some = [(1, 1, "full", False), (64, 1, "sliding", False), (512, 512, "sliding, read", False)]
    some += [(64, 0, "full, read", False), (512, 512, "none", True), (1, 1, "full", True)]
    sizes = (1, 1), (64, 1), (64, 0), (512, 512), (2048, 0)
    cases = [(*size, *rest) for size, *rest in itertools.product(sizes, layouts, (False, True))] if every else some
    for tokens, length, layout, invariant in cases:
        q, k = (empty(1, tokens, heads, 64).transpose(1, 2) for heads in (64, 8))
        window, slots = layouts[layout]
        op._paged_attention(q, k, k, empty(64), 0.125, integers(tokens, 6), window, length, invariant, *slots)
    op._store(k, k, integers(tokens, 6), *cache)
    for draw in (None, sampling.Draw(*(empty(4, n, dtype=torch.float32) for n in (201088, 1, 1, 1)), integers(4, 1))):
        sampling.choose(empty(4, 201088), draw)


def dense(n, k, kind, biased=True):
    adapter = (empty(RANK, k, dtype=torch.float32), empty(n, RANK, dtype=torch.float32))
    weight = empty(n, k, dtype=torch.int8 if kind == "int8" else None)
    scales = empty(n, dtype=torch.float32) if kind == "int8" else None
    return weight, empty(n) if biased else None, scales, *(adapter if kind == "lora" else (None, None)), 2.0


def projections(every):
    some = [(tokens, "plain", False) for tokens in (1, 8, 16, 64)]
    some += [(1, "lora", False), (8, "lora", False), (1, "int8", False), (16, "int8", False), (512, "plain", True)]
    for tokens, kind, invariant in choose(every, some, TOKENS, ("plain", "lora", "int8"), (False, True)):
        x, angles = empty(1, tokens, WIDTH), empty(1, tokens, 32)
        op._linear(empty(1, tokens, 4096), *dense(WIDTH, 4096, kind), 0.0, invariant)
        if tokens <= 512 and kind != "lora" and (every or tokens == 8):
            op._linear(x, *dense(201088, WIDTH, kind, biased=False), 0.0, invariant)
        for middle in {kind, "plain"} if kind == "lora" else {kind}:
            layers = dense(4096, WIDTH, kind), dense(512, WIDTH, middle), dense(512, WIDTH, kind)
            op._qkv_rope(x, empty(WIDTH), 1e-5, angles, angles, *map(list, zip(*layers, strict=True)), 0.0, invariant)


def norms(every):
    for tokens, invariant in choose(every, [(1, False), (8, False), (512, True)], TOKENS, (False, True)):
        x = empty(1, tokens, WIDTH)
        op._norm_route(x, x, empty(WIDTH), 1e-5, empty(EXPERTS, WIDTH), empty(EXPERTS), 4, invariant)
    x = empty(64, WIDTH).requires_grad_()
    op._rms_norm(sum(op.add_rms_norm(x, x, empty(WIDTH), 1e-5)), empty(WIDTH), 1e-5).sum().backward()
    op._linear_loss(x, empty(99, WIDTH), integers(64), -100)[0].sum().backward()


def experts(every):
    def packed(n):
        blocks = empty(EXPERTS, n, WIDTH // 32, 16, dtype=torch.uint8)
        return blocks, empty(EXPERTS, WIDTH // 32, n, dtype=torch.uint8).mT, empty(EXPERTS, n)

    def factors(n):
        """With the strides that views of peft's matrices have."""
        left, right = empty(EXPERTS, RANK, WIDTH, dtype=torch.float32), empty(n, RANK, EXPERTS, dtype=torch.float32)
        return left.mT, right.permute(2, 1, 0)

    def run(x, adapted, invariant):
        low_rank = [*factors(2 * WIDTH), *factors(WIDTH)] if adapted else [None] * 4
        routes = integers(len(x), 4), empty(len(x), 4)
        return op._experts(x, *routes, *layers, 1.702, 7.0, x, low_rank, [2.0, 2.0], invariant)

    layers = *packed(2 * WIDTH), *packed(WIDTH)
    some = [(1, False, False), (8, True, False), (64, False, False), (2048, False, False)]
    for tokens, adapted, invariant in choose(every, some, TOKENS, (False, True), (False, True)):
        run(empty(tokens, WIDTH), adapted, invariant)
    for tokens, adapted in choose(every, [(64, True)], (1, 8, 64, 512, 1024, 2048), (False, True)):
        run(empty(tokens, WIDTH).requires_grad_(), adapted, False).sum().backward()
    d_down = empty(EXPERTS, WIDTH, WIDTH)
    ops.moe.weight_gradient.add_weight_gradient(d_down, empty(256, WIDTH), empty(64, WIDTH), integers(256))
    ops.mxfp4.round_into(*layers[3:5], d_down)
    ops.moe.staging.is_on_host = lambda _: True
    run(empty(1, WIDTH), False, False)


PARTS = {part.__name__: part for part in (attention, paged, projections, norms, experts)}


def main(target, *wanted):
    pretend(target)
    triton.JITFunction.run = functools.partialmethod(compile_instead)
    products = torch.library.Library("aten", "IMPL")  # Nothing reads them, and at these sizes they take minutes.
    with warnings.catch_warnings(record=True):
        products.impl("mm", lambda a, b: a.new_empty(len(a), b.shape[1]), "CPU")
        products.impl("addmm", lambda _, a, b, **__: a.new_empty(len(a), b.shape[1]), "CPU")
    torch.set_default_dtype(torch.float32 if "fp32" in wanted else torch.bfloat16)
    for name in [name for name in wanted if name in PARTS] or PARTS:
        PARTS[name]("all" in wanted)


if __name__ == "__main__":
    main(*sys.argv[1:])

import functools
import itertools
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from accuracy import assert_accurate, error, widened
from torch.nn.functional import linear

from benchmarks import models
from benchmarks.models import packed
from gptoss_compile import optimize
from gptoss_compile.ops import cpu, mxfp4, target
from gptoss_compile.ops.attention import portable
from gptoss_compile.ops.attention.mask import Mask
from gptoss_compile.ops.attention.reference import reference as sink_attention
from gptoss_compile.ops.attention.table import kv_pointers_of
from gptoss_compile.ops.cpu import build
from gptoss_compile.ops.moe import on_cpu
from gptoss_compile.ops.moe.reference import Experts, Projection, swiglu
from gptoss_compile.ops.moe.reference import reference as mxfp4_moe
from gptoss_compile.ops.norm.reference import reference as add_rms_norm
from gptoss_compile.weights.loading import load

each_dtype = pytest.mark.parametrize("dtype", cpu.DTYPES, ids=str)
HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
SIMDE = Path("/usr/include/simde/x86/avx512.h")
EMULATED = (*build.AVX2[1:], "-DAVX512", "-DSIMDE_ENABLE_NATIVE_ALIASES", "-include", str(SIMDE), "-O1")
FORMS = {
    "no vector instructions": (),
    "AVX2": build.AVX2,
    "AVX-512": build.AVX512,
    "emulated AVX-512": EMULATED,
    "emulated VNNI and bf16": (*EMULATED, "-DVNNI", "-DBF16_PRODUCTS"),
}


def forget_library(patch):
    patch.setattr(cpu, "_library", functools.cache(cpu._library.__wrapped__))


@pytest.fixture(
    scope="module",
    params=["native", "clang", *(pytest.param(name, marks=[pytest.mark.slow] * ("emul" in name)) for name in FORMS)],
)
def library(request):
    """Also the forms that other processors run."""
    name, settings = request.param, {}
    with pytest.MonkeyPatch.context() as patch:
        if name == "clang" or "emulated" in name:
            if not shutil.which("clang++"):
                pytest.skip("needs clang++")
            settings = {"cpp.cxx": ("clang++",)}
        if "emulated" in name and not SIMDE.exists():
            pytest.skip("needs SIMDe")
        if name in FORMS:
            if FORMS[name] in build.instruction_sets()[:1] or (FORMS[name] and not HAS_AVX2):
                pytest.skip("is the native form, or needs AVX2")
            if name == "AVX-512" and torch.backends.cpu.get_cpu_capability() != "AVX512":
                pytest.skip("needs AVX-512")
            patch.setattr(build, "instruction_sets", lambda: [FORMS[name]])
        with torch._inductor.config.patch(settings):
            return build.load()


@pytest.fixture
def kernels(library, monkeypatch):
    monkeypatch.setattr(cpu, "_library", lambda: library)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_rounded_once(ours, exact):
    assert error(ours, exact) <= 1.02 * error(exact.to(ours.dtype), exact) + 1e-6


def assert_row_invariant(function, *batched):
    """For fewer rows, other places, NaN in the other rows, and more threads."""

    def results(*rows):
        found = function(*rows)
        return found if isinstance(found, tuple) else (found,)

    whole, count = results(*batched), len(batched[0])
    for size, threads in zip((*range(1, 9), 13, count // 2, count), itertools.cycle((3, 1)), strict=False):
        torch.set_num_threads(threads)
        rows = torch.randperm(count)[:size]
        for some, all_ in zip(results(*(x[rows] for x in batched)), whole, strict=True):
            assert torch.equal(some, all_[rows])
    torch.set_num_threads(1)
    spoiled = batched[0].clone()
    spoiled[::2] = torch.nan
    for some, all_ in zip(results(spoiled, *batched[1:]), whole, strict=True):
        assert torch.equal(some[1::2], all_[1::2])


@each_dtype
@pytest.mark.parametrize("kind", ["same", "fp32", "int8"])
@pytest.mark.parametrize(("rows", "n", "k"), [(400, 50, 8), (15, 131, 97), (103, 21, 1601), (14, 1, 3)])
def test_linear(kernels, dtype, kind, rows, n, k):
    x, bias, scales = torch.randn(k, rows).to(dtype).T, torch.randn(n).to(dtype), None
    weight = torch.randn(n, k).to(dtype if kind == "same" else torch.float32)
    if kind == "int8":
        weight, scales = torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.rand(n).double() / 64
    assert cpu.serves_dense(x, weight, bias)
    exact = linear(x.double(), weight.double() * (1 if scales is None else scales[:, None]))
    ours = cpu.linear(x[:, None], weight, bias, scales)
    assert ours.dtype == dtype
    assert_rounded_once(ours, (exact + bias)[:, None])
    assert error(cpu.linear(x, weight, None, scales, torch.float32), exact) < 1e-6
    assert_row_invariant(lambda x: cpu.linear(x, weight, bias, scales, torch.float32), x)


@pytest.mark.parametrize("dtype", cpu.DTYPES[:2], ids=str)
def test_every_value_is_widened_and_rounded_as_by_torch(kernels, dtype):
    every, one = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)[:, None], torch.ones(1, 1)
    same = functools.partial(torch.testing.assert_close, atol=0, rtol=0, equal_nan=True)
    same(cpu.linear(every, one, None, dtype=torch.float32), every.float())
    ties = (every[1:].float() + every[:-1].float()) / 2
    wide = torch.cat([ties, ties.nextafter(one), ties * 1.001, every.float() * 2, one * 65519.9, one * 65520])
    same(cpu.linear(wide, one, None, dtype=dtype), wide.to(dtype))


@each_dtype
@pytest.mark.parametrize("width", [1, 37, 2880])
def test_add_rms_norm(kernels, dtype, width):
    x, residual, weight = *torch.randn(2, width, 20).to(dtype).mT, torch.randn(width).double()
    normed, total = cpu.add_rms_norm(x, residual, weight, 0.01)
    assert torch.equal(total, x + residual)
    assert_rounded_once(normed, add_rms_norm(total.double(), 0, weight, 0.01)[0])
    alone, given = cpu.add_rms_norm(total, None, weight, 0.01)
    assert torch.equal(alone, normed) and given is total
    assert torch.equal(cpu.add_rms_norm(x, residual.float(), weight, 0.01)[1], x + residual.float())
    assert_row_invariant(lambda *rows: cpu.add_rms_norm(*rows, weight, 0.01), x, residual)


@each_dtype
@pytest.mark.parametrize(("tables", "half"), [(1, 32), (14, 5)])
def test_rotate(kernels, dtype, tables, half):
    x, (cos, sin) = torch.randn(14, 9, 8 * half).to(dtype)[..., : 6 * half], torch.randn(2, tables, 9, half).to(dtype)
    (first, second), c, s = x.double().unflatten(-1, (3, -1)).chunk(2, -1), cos[:, :, None], sin[:, :, None]
    exact = torch.cat([first * c - second * s, second * c + first * s], -1).flatten(2)
    assert_rounded_once(cpu.rotate(x, cos, sin), exact)
    assert_row_invariant(cpu.rotate, *(t.expand(14, -1, -1).flatten(0, 1)[:, None] for t in (x, cos, sin)))


@each_dtype
@pytest.mark.parametrize(("experts", "top_k"), [(32, 4), (5, 5), (128, 19), (3, 1)])
def test_top_k_softmax(kernels, dtype, experts, top_k):
    logits = (torch.randn(100, experts) * 8).round().div(4).to(dtype)  # With many ties.
    weights, indices = cpu.top_k_softmax(logits, top_k)
    best, expected = (x[:, :top_k] for x in logits.double().sort(descending=True, stable=True))
    assert torch.equal(indices, expected) and weights.dtype == dtype
    assert_rounded_once(weights, best.softmax(-1))
    assert_row_invariant(lambda rows: cpu.top_k_softmax(rows, top_k), logits)


def test_logits_that_are_not_finite_give_distinct_experts(kernels):
    nan, inf = torch.nan, torch.inf
    weights, indices = cpu.top_k_softmax(torch.tensor([[nan] * 4, [1, 2, nan, 0], [-inf] * 4, [-inf, 0, -inf, 0]]), 3)
    assert indices.tolist() == [[0, 1, 2], [2, 1, 0], [0, 1, 2], [1, 3, 0]]
    assert weights[:3].isnan().all() and weights[3].tolist() == [0.5, 0.5, 0]


def attend(q, k, v, sinks, start, end):
    out = q.new_empty(q.transpose(1, 2).shape, dtype=torch.float32).transpose(1, 2)
    cpu.attention(q, k, v, sinks, 0.2, start, end, out)
    return out


@each_dtype
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size"), [(16, 1, 300, 64), (2, 4, 70, 32), (10, 37, 45, 21), (16, 20, 90, 144)]
)
def test_attention(kernels, monkeypatch, dtype, heads, queries, keys, size):
    q, sinks = torch.randn(3, heads, queries, size).to(dtype), torch.randn(heads).to(dtype) * 3
    k, v = torch.randn(3, keys, 2, size).to(dtype).transpose(1, 2), torch.randn(3, 2, keys, size).to(dtype)
    sinks[:2] = torch.tensor([80, -1e4])
    start, end = torch.randint(1, 5, (3, queries)).int(), torch.randint(5, keys + 9, (3, queries)).int()
    start[0, 0] = keys + 5  # It sees nothing.
    masks = Mask(False, None, start, end), Mask(True, 4)
    expected = [sink_attention(*widened(q, k, v, sinks), None, mask) for mask in masks]
    k[:, :, 0] = v[:, :, 0] = torch.nan  # No query sees it.
    monkeypatch.setattr(portable, "forward", None)
    for mask, exact in zip(masks, expected, strict=True):
        assert_rounded_once(torch.ops.gptoss.sink_attention(q, k, v, sinks, None, *mask), exact)


@each_dtype
@pytest.mark.parametrize(("heads", "size", "window"), [(16, 64, 128), (6, 21, 40), (2, 16, 3)])
def test_a_query_depends_only_on_the_keys_it_sees(kernels, dtype, heads, size, window):
    q, sinks = torch.randn(2, heads, 100, size).to(dtype), torch.randn(heads)
    k, v = torch.randn(2, 2, 2, 100, size).to(dtype)
    k[1, :, 70], v[1, :, 71] = torch.nan, torch.inf  # Only some queries see these.
    start, end = Mask(True, window).ranges(q, k)
    whole = attend(q, k, v, sinks, start, end)
    assert whole[0].isfinite().all() and whole[1, :, :70].isfinite().all() and whole[1, :, 70].isnan().all()
    torch.set_num_threads(3)
    for row, first, last in ((0, 0, 100), (0, 99, 100), (0, 41, 43), (0, 33, 62), (1, 69, 70), (1, 60, 70), (1, 0, 1)):
        since, (some_k, some_v) = start[row, first], torch.full((2, 1, 120, size, 2), torch.nan, dtype=dtype)
        some_k, some_v = some_k.permute(0, 3, 1, 2), some_v.mT.contiguous().transpose(1, 2)
        some_k[0, :, 7 : 7 + last - since], some_v[0, :, 7 : 7 + last - since] = (x[row, :, since:last] for x in (k, v))
        bounds = (x[row, None, first:last] - since + 7 for x in (start, end))
        some = attend(q[row, None, :, first:last], some_k, some_v, sinks, *bounds)
        assert torch.equal(some[0], whole[row, :, first:last])


@each_dtype
@pytest.mark.parametrize(("heads", "size", "window", "batch"), [(16, 64, None, 1), (6, 21, 20, 1), (2, 16, 3, 9)])
def test_paged_attention_gives_the_bits_of_contiguous_keys(kernels, dtype, heads, size, window, batch):
    # Each sequence's past, its new tokens, how many of them the cache keeps, its origin and its stop.
    sequences = (0, 19, 19, 0, 99), (47, 1, 1, 0, 99), (32, 1, 0, 5, 99), (21, 30, 28, 17, 45), (5, 3, 3, 7, 99)
    block_table, sinks = torch.randperm(20).int(), torch.randn(heads)
    slots = (block_table[:, None] * 16 + torch.arange(16)).view(5, 64)
    cache = torch.full((2, 2, 330, size), torch.nan, dtype=dtype)[:, :, :320]
    after, table, new, expected = cache.clone(), [], [], []
    for row, (past, count, kept, origin, stop) in enumerate(sequences):
        q, kv = torch.randn(1, heads, count, size).to(dtype), torch.randn(2, 2, past + count, size).to(dtype)
        cache[:, :, slots[row, :past]] = kv[:, :, :past]
        after[:, :, slots[row, : past + kept]] = kv[:, :, : past + kept]
        table += [[4 * row, len(table), past, kept, origin, stop]] * count
        start, end = Mask(True, window).ranges(q, kv)
        expected.append(attend(q, *kv[:, None], sinks, start.clamp(min=origin), end.clamp(max=stop)).to(dtype))
        new.append((q, *kv[:, None, :, past:]))

    def in_rows(parts):
        return torch.cat(parts, 2)[0].unflatten(1, (batch, -1)).transpose(0, 1).contiguous()

    if window:  # Pages that have left the window are gone.
        block_table[4] = -1
    torch.set_num_threads(3)
    for stores, stored in (False, cache.clone()), (True, after):
        arguments = (
            sinks,
            0.2,
            torch.tensor(table),
            window,
            *cache,
            torch.tensor(kv_pointers_of(*cache)),
            block_table,
            stores,
        )
        assert torch.equal(cpu.paged_attention(*map(in_rows, zip(*new, strict=True)), *arguments), in_rows(expected))
        torch.testing.assert_close(cache, stored, atol=0, rtol=0, equal_nan=True)


def projection(experts, n, k, gain, dtype):
    weight = packed(experts, n, k, gain, dtype, "cpu")
    return Projection(weight.blocks, weight.scales, torch.randn(experts, n).to(dtype) / 8)


@pytest.mark.parametrize(("n", "k"), [(130, 96), (113, 64), (64, 2880), (2, 32), (3, 128)])
@pytest.mark.parametrize(("terms", "allowed"), [(1, 1e-4), (2, 1e-6)])
def test_packed_product(kernels, n, k, terms, allowed):
    layer, chosen = projection(5, n, k, 1, torch.float32), torch.tensor([0, 1, 1, 3, 3, 3, *[4] * 67])
    x = torch.randn(len(chosen), k) * torch.randn(k).exp()
    exact = (mxfp4.unpack(*layer[:2], torch.float64)[chosen] @ x.double()[..., None])[..., 0] + layer.bias[chosen]
    for scales in (layer.scales, layer.scales.contiguous()):
        assert error(on_cpu.product(x, None, chosen, layer._replace(scales=scales), terms), exact) < allowed


def test_the_largest_sums_of_a_block_are_exact(kernels):
    blocks = torch.tensor([0x77, 0xFF, 0x7F, 0]).byte()[None, :, None, None].repeat(1, 1, 1, 16)
    layer = Projection(blocks, torch.full((1, 4, 1), 127).byte(), torch.zeros(1, 4))
    x = torch.tensor([32640.0, -32640, 32513, -32513, 16384 + 128, 16384 + 129, 32766])[:, None].repeat(1, 32)
    assert torch.equal(on_cpu.product(x, None, torch.zeros(7).long(), layer, 1), x @ layer.weight(0, x.dtype).T)


def test_extreme_inputs_stay_in_their_rows(kernels):
    layer, x = projection(1, 4, 64, 1, torch.float32)._replace(bias=torch.zeros(1, 4)), torch.ones(6, 64)
    x[0, 40], x[1, 3], x[2], x[3], x[4], x[5] = torch.nan, torch.inf, 0, 1e30, 1e-25, 2 - 2**-20
    out = on_cpu.product(x, None, torch.zeros(6).long(), layer, 2)
    assert not out[:2].isfinite().any()
    torch.testing.assert_close(out[2:], x[2:] @ layer.weight(0, x.dtype).T, atol=0, rtol=1e-5)


def routed(dtype, tokens=70):
    experts = Experts(projection(3, 128, 96, 3.5, dtype), projection(3, 96, 64, 0.05, dtype), 1.702, 7.0)
    indices = torch.rand(tokens, 5).topk(3).indices - 1  # Some are out of range, on either side.
    return torch.randn(tokens, 96).to(dtype), indices, torch.rand(tokens, 3).to(dtype), experts


def stock_experts(x, indices, weights, experts, factors=(0, 0)):
    """Every step in x's dtype. The factors are added to the weights."""
    out, (gate_up, down, alpha, limit) = torch.zeros_like(x), experts
    first, second = (mxfp4.unpack(*p[:2], x.dtype) + f for p, f in zip((gate_up, down), factors, strict=True))
    for expert in range(len(first)):
        hidden = swiglu(x @ first[expert].T + gate_up.bias[expert], alpha, limit)
        out += (hidden @ second[expert].T + down.bias[expert]) * (weights * (indices == expert)).sum(1, keepdim=True)
    return out


@each_dtype
def test_experts(kernels, monkeypatch, dtype):
    x, indices, weights, experts = routed(dtype)
    x[:, 5] *= 60  # Real activations have such channels, which cost the rest of their block some bits.
    ours, exact = on_cpu.forward(x, indices, weights, experts), mxfp4_moe(x.double(), indices, weights, experts)
    assert_accurate(ours, stock_experts(x, indices, weights, experts), exact)
    assert_row_invariant(lambda *rows: on_cpu.forward(*rows, experts), x, indices, weights)
    monkeypatch.setattr(on_cpu, "CHUNK", 16)
    assert torch.equal(on_cpu.forward(x, indices.int(), weights, experts), ours)


@each_dtype
def test_addends(kernels, dtype):
    *rows, experts = routed(dtype)
    factors = torch.randn(3, 128, 96).to(dtype) / 8, torch.randn(3, 96, 64).to(dtype) / 256

    def addend(factor, x, chosen):
        assert x.dtype == dtype
        return (factor[chosen].float() @ x.float()[..., None])[..., 0]

    ours = on_cpu.forward(*rows, experts, tuple(functools.partial(addend, f) for f in factors))
    exact = stock_experts(*widened(*rows), experts, widened(*factors))
    assert_accurate(ours, stock_experts(*rows, experts, factors), exact)
    unchanged = on_cpu.forward(*rows, experts, tuple(functools.partial(addend, f * 0) for f in factors))
    assert torch.equal(unchanged.view(torch.uint8), on_cpu.forward(*rows, experts).view(torch.uint8))


def test_nothing_to_do(kernels):
    x, indices, weights, experts = routed(torch.float32, 2)
    assert on_cpu.forward(x[:0], indices[:0], weights[:0], experts).shape == (0, 96)
    assert not on_cpu.forward(x, indices * 0 - 1, weights, experts).any()
    assert cpu.linear(x[:0], x, None).shape == (0, 2)
    assert torch.equal(cpu.linear(x[:, :0], torch.ones(48, 0), x[0, :48]), x[0, :48].expand(2, -1))
    q, nowhere = torch.ones(1, 2, 3, 8), torch.zeros(1, 3).long()
    assert not attend(q, q[:, :, :0], q[:, :, :0], torch.full((2,), -torch.inf), nowhere, nowhere + 5).any()


def test_what_a_kernel_would_misread_is_refused():
    x, q, ends = torch.ones(2, 8), torch.ones(1, 2, 3, 8), torch.ones(1, 3).long()
    *rows, experts = routed(torch.float32)
    for call in (
        lambda: cpu.linear(x, x.char(), None),
        lambda: cpu.linear(x, x.bfloat16(), None),
        lambda: cpu.linear(x, torch.ones(8, 8).T, None),
        lambda: cpu.linear(x, x, x[0]),
        lambda: cpu.linear(x.to("meta"), x, None),
        lambda: cpu.add_rms_norm(x, x[:1], x[0], 0.1),
        lambda: cpu.add_rms_norm(x, None, x[0].char(), 0.1),
        lambda: cpu.rotate(x[None], x[None, :1, :2], x[None, :1, :2]),
        lambda: cpu.top_k_softmax(x, 9),
        lambda: cpu.attention(q, q, q, x[:, 0], 1.0, ends, ends, torch.empty_like(q)),
        lambda: cpu.paged_attention(q, q, q, x[:, 0], 1.0, ends, None, q[0], q[0], ends[0], ends[0], True),
        lambda: on_cpu.forward(rows[0][:, :64], *rows[1:], experts),
    ):
        with pytest.raises((ValueError, TypeError)):
            call()


@pytest.mark.skipif(not HAS_AVX2, reason="needs a compiler for x86")
@pytest.mark.parametrize("flags", [build.AVX2 + build.AVX_VNNI, sum(build.AVX512_EXTRAS.values(), build.AVX512)])
def test_the_forms_for_newer_processors_compile(flags):
    command = [build._compiler(), *build.FLAGS, *flags, "-O0", "-S", "-o", "-", "-x", "c++", "-"]
    assert "vpdpbusd" in subprocess.run(command, input=build.source(), capture_output=True, text=True).stdout


# Runs one kernel on a copy of memory: the count and the places of its pointers, its arguments, and its tensors.
DRIVER = """
#include <cstdio>
int main(int, char** names) {
    static int64_t words[1 << 20];
    const size_t size = fread(words, 1, sizeof words, stdin);
    for (int64_t at = 1; at <= *words; at++) words[words[at]] += int64_t(words);
    const bool done = (strcmp(names[1], "packed") ? experts : packed)(words + 1 + *words);
    return !done || fwrite(words, 1, size, stdout) != size;
}
"""


def run_elsewhere(command, name, tensors, sizes, *reals):
    """As `cpu.run`, on three threads of a program that ends in DRIVER."""
    storages = [torch.empty(0).byte().set_(x.untyped_storage()) for x in tensors if x is not None]
    words, pointers, first = [3], [], 1 + len(storages)
    header = 8 * (first + 1 + 2 * len(tensors) + len(sizes) + len(reals))
    places = list(itertools.accumulate((-(-len(x) // 8) * 8 for x in storages), initial=header))
    for x in tensors:
        if x is None:
            words += 0, 0
        else:
            pointers.append(first + len(words))
            words += places[len(pointers) - 1] + x.storage_offset() * x.element_size(), cpu.CODES[x.dtype]
    words = len(pointers), *pointers, *words, *sizes
    memory = struct.pack(f"{len(words)}q{len(reals)}d", *words, *reals)
    memory += b"".join(x.numpy().tobytes() + bytes(-len(x) % 8) for x in storages)
    memory = bytearray(subprocess.run([*command, name], input=memory, capture_output=True, check=True).stdout)
    for x, place in zip(storages, places, strict=False):
        x.copy_(torch.frombuffer(memory, dtype=torch.uint8, offset=place, count=len(x)))


@pytest.mark.skipif(not HAS_AVX2, reason="compares with x86")
@pytest.mark.parametrize(("flags", "core"), [(build.NEON_DOT, "cortex-a76"), ((), "cortex-a72")], ids=["dot", "plain"])
def test_neon_gives_the_bits_of_x86(tmp_path, monkeypatch, flags, core):
    compiler, emulator = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
    if not (compiler and emulator):
        pytest.skip("needs aarch64-linux-gnu-g++ and qemu-aarch64")
    program, flags = tmp_path / "kernels", [flag for flag in (*build.FLAGS, *flags) if flag != "-shared"]
    command = [compiler, *flags, "-static", "-save-temps", "-o", program, "-x", "c++", "-"]
    subprocess.run(command, input=build.source() + DRIVER, text=True, check=True, cwd=tmp_path)
    instructions = set(next(tmp_path.glob("*.s")).read_text().split())
    assert "tbl" in instructions and ("sdot" in instructions) == (core == "cortex-a76")

    chosen, calls = torch.tensor([0, 1, 1, 3, 3, 3, *[4] * 67]), []
    for n, k, terms in (130, 96, 1), (113, 64, 2), (64, 2880, 1), (3, 32, 2):
        x, layer = torch.randn(len(chosen), k) * torch.randn(k).exp(), projection(5, n, k, 1, torch.float32)
        x[1], x[2], x[3], layer.blocks[1, 0], layer.blocks[1, 1] = 32640, -32513, 1e30, 0x77, 0xFF  # The largest sums.
        calls.append(functools.partial(on_cpu.product, x, None, chosen, layer, terms))
    calls += [functools.partial(on_cpu.forward, *routed(dtype, tokens)) for dtype in cpu.DTYPES for tokens in (1, 70)]
    native = [call() for call in calls]
    monkeypatch.setattr(on_cpu, "run", functools.partial(run_elsewhere, [emulator, "-cpu", core, program]))
    for call, expected in zip(calls, native, strict=True):
        assert torch.equal(call(), expected)


def test_callers_on_several_threads_share_the_workers(kernels):
    x, weight = torch.randn(40, 256), torch.randn(500, 256)
    expected = cpu.linear(x, weight, None)

    def agrees(threads):
        torch.set_num_threads(threads)
        return all(torch.equal(cpu.linear(x, weight, None), expected) for _ in range(30))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(agrees, (2, 3, 3, 5, 2, 2)))


# The worker is held in a signal handler, as if another program had its core. An OpenMP region would never end.
STALLED_WORKER = """
#include <signal.h>
#include <unistd.h>
int main() {
    alarm(60);
    static std::atomic<int> done, stalled;
    static std::atomic<pthread_t> worker;
    const pthread_t caller = pthread_self();
    auto share = [](auto task) { Kernel{2}.parallel(100, LEAST_SHARED_WORK, 0, [&](int64_t, Floats*) { task(); }); };
    while (!worker) share([&] { pthread_self() == caller ? void(usleep(100)) : void(worker = pthread_self()); });
    signal(SIGUSR1, [](int) { for (stalled = 1;;) pause(); });
    while (!pool.posted->sleepers) usleep(100);
    pthread_mutex_lock(&pool.posted->mutex);
    pthread_kill(worker, SIGUSR1);
    while (!stalled) usleep(100);
    pthread_mutex_unlock(&pool.posted->mutex);
    for (int kernel = 0; kernel < 3; kernel++) share([] { done++; });
    return done != 300;
}
"""


def test_a_kernel_does_not_wait_for_a_worker_that_has_no_core(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "FILES", ("simd", "threads"))
    command = [build._compiler(), "-std=c++17", "-pthread", "-o", tmp_path / "program", "-x", "c++", "-"]
    subprocess.run(command, input=build.source() + STALLED_WORKER, text=True, check=True)
    assert subprocess.run([tmp_path / "program"]).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="lists threads in /proc")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_workers(kernels):
    x, weight = torch.randn(4, 256), torch.randn(500, 256)
    torch.set_num_threads(2)
    expected = cpu.linear(x, weight, None).tolist()
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(cpu.linear(x, weight, None).tolist() != expected or len(os.listdir("/proc/self/task")) != 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_large_weights_are_loaded_with_a_wish_for_huge_pages(tmp_path):
    optimize(models.build("tiny", "cpu", vocab_size=12000)).save_pretrained(tmp_path)
    head = load(tmp_path)[0].lm_head.weight
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    for address in head.data_ptr(), head.data_ptr() + head.nbytes - 1:
        (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))
        assert "hg" in flags.split()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one, and a library that is quick to build."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build, "source", lambda: 'extern "C" { void* start_team; int answer() { return 42; } }')
    forget_library(monkeypatch)
    return tmp_path / "gptoss_compile"


@pytest.mark.parametrize("kept", [0, 0.3, 0.99])
def test_a_cached_library_that_was_cut_short_is_rebuilt(cache, monkeypatch, kept):
    build.load()
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    file.unlink()  # This process has it mapped.
    file.write_bytes(whole[: int(len(whole) * kept)])
    assert build.load().answer() == 42
    assert len(whole) in (file.stat().st_size for file in cache.iterdir())
    monkeypatch.setattr(subprocess, "run", None)
    assert build.load().answer() == 42


@pytest.mark.parametrize("blocked", ["the cache", "our folder"])
def test_a_cache_that_cannot_be_written_is_done_without(cache, monkeypatch, blocked):
    cache.touch()  # A file in the way stops root too, which permissions do not.
    if blocked == "the cache":
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache / "below"))
    with warnings.catch_warnings(action="error"):
        assert cpu._library().answer() == 42


def test_no_header_of_python_or_torch_is_needed():
    command = [build._compiler(), *build.FLAGS, *build.instruction_sets()[-1], "-M", "-x", "c++", "-"]
    listed = subprocess.run(command, input=build.source(), capture_output=True, text=True, check=True).stdout
    headers = {Path(word).name for word in listed.split()}
    assert "cstdint" in headers and not headers & {"Python.h", "omp.h", "Macros.h"}


def test_a_compiler_that_is_older_than_the_processor_builds_a_plainer_form(cache, monkeypatch):
    monkeypatch.setattr(build, "instruction_sets", lambda: [("-mno-such-instructions",), ()])
    assert build.load().answer() == 42


@pytest.mark.parametrize("cause", ["too old", r"no C\+\+ compiler named absent"])
def test_a_failed_build_is_told_once(cache, monkeypatch, cause):
    monkeypatch.setattr(build, "source", lambda: "#error too old")
    x, settings = torch.randn(2, 8), {"cpp.cxx": (None, "absent")} if "absent" in cause else {}
    with torch._inductor.config.patch(settings), pytest.warns(UserWarning, match=f"more slowly: .*{cause}") as caught:
        assert torch.equal(torch.ops.gptoss._linear(x, x, *[None] * 4, 1.0, 0.0, False), linear(x, x))
        assert target.implementation(torch.device("cpu"), torch.bfloat16) == "portable PyTorch on cpu"
    assert len(caught) == 1

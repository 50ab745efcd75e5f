"""Other expert kernels behind one interface. Each gets its routing tables built beforehand, and none is a dependency.

A peer takes a layer's `Experts`. It returns a function that takes x, indices and weights, and returns the call to time.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gptoss_compile.ops import mxfp4
from gptoss_compile.ops.moe.reference import Experts, Projection, swiglu

from .harness import require_cuda

Layer = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]


@torch.compile(dynamic=True)
def _activate(before: Tensor, alpha: float, limit: float) -> Tensor:
    return swiglu(before.float(), alpha, limit).to(before.dtype)


@torch.compile(dynamic=True)
def _mix(results: Tensor, weights: Tensor) -> Tensor:
    slots = results.view(len(weights), -1, results.shape[1]).float()
    return sum(slots[:, slot] * weights[:, slot, None] for slot in range(4)).to(results.dtype)  # type: ignore[attr-defined]


def grouped_mm(experts: Experts) -> Layer:
    """On weights expanded to bf16, as stock holds them."""
    gate_up, down = (mxfp4.dequantize(layer.blocks, layer.scales, torch.bfloat16) for layer in experts[:2])

    def bind(x: Tensor, indices: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        chosen, order = indices.flatten().sort()
        ends, rows, back = (
            chosen.bincount(minlength=len(down)).cumsum(0).int(),
            order // indices.shape[1],
            order.argsort(),
        )

        def call() -> Tensor:
            before = torch.nn.functional.grouped_mm(x[rows], gate_up, offs=ends) + experts.gate_up.bias[chosen]
            results = torch.nn.functional.grouped_mm(_activate(before, *experts[2:]), down, offs=ends)
            return _mix((results + experts.down.bias[chosen])[back], weights)

        return call

    return bind


def humming(experts: Experts, layout: str) -> Layer:
    require_cuda(experts.down.bias.device)
    from humming.layer import HummingLayer
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    def load(source: Projection) -> Any:
        count, n, blocks, _ = source.blocks.shape
        layer = HummingLayer(
            shape_n=n, shape_k=blocks * mxfp4.BLOCK, num_experts=count, has_bias=True, torch_dtype=torch.bfloat16,
            weight_config={"quant_method": "gpt_oss_mxfp4"}, pad_n_to_multiple=256, pad_k_to_multiple=128,
        ).cuda()  # fmt: skip
        layer.load_from_tensors(
            {"weight": source.blocks.flatten(2), "weight_scale": source.scales.contiguous(), "bias": source.bias}
        )
        layer.transform()
        return layer

    def routed(layer: Any, indices: Tensor) -> Callable[..., Tensor]:
        tuning = get_heuristics_config(layer.humming_config, shape_m=indices.numel(), gemm_type=layout)
        _, *tables = generate_moe_tensors(indices.int(), len(experts.down.bias), layout, tuning["block_shape"][0])
        named = dict(zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))
        return functools.partial(
            layer, **named, compute_config=json.dumps({"gemm_type": layout}), tuning_config=json.dumps(tuning)
        )

    layers = [load(layer) for layer in experts[:2]]

    def bind(x: Tensor, indices: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        (gate_up, down), top_k = (routed(layer, indices) for layer in layers), indices.shape[1]
        if layout == "indexed":
            return lambda: _mix(down(_activate(gate_up(x, top_k=top_k), *experts[2:]), top_k=1), weights)
        order = indices.flatten().argsort(stable=True)
        rows, back = order // top_k, order.argsort()
        return lambda: _mix_sorted(down(_activate(gate_up(x[rows], top_k=1), *experts[2:]), top_k=1), back, weights)

    return bind


@torch.compile(dynamic=True)
def _mix_sorted(results: Tensor, back: Tensor, weights: Tensor) -> Tensor:
    return _mix(results[back], weights)


def triton_kernels(experts: Experts, warps: int) -> Layer:
    """OpenAI's, from the wheel tokenspeed-triton-kernels."""
    require_cuda(experts.down.bias.device)
    from triton.language import target_info
    from triton.runtime.jit import JITFunction

    if not hasattr(target_info, "is_hip_gfx1250"):  # The wheel expects these of a newer Triton. No kernel changes.
        target_info.is_hip_gfx1250 = target_info.is_hip_cdna4
        JITFunction.def_file_line_number = JITFunction.def_file_col_number = 1
    from triton_kernels import matmul, swiglu, tensor
    from triton_kernels.tensor_details import layout

    def load(source: Projection) -> dict[str, Any]:
        values = tensor.wrap_torch_tensor(source.blocks.flatten(2).mT, dtype=tensor.FP4)
        scales = tensor.wrap_torch_tensor(source.scales.contiguous().mT)
        scales = tensor.convert_layout(scales, layout.HopperMXScaleLayout(mx_axis=-2, num_warps=warps))
        return {
            "b": tensor.convert_layout(values, layout.HopperMXValueLayout(mx_axis=-2, mma_version=3)),
            "bias": source.bias.float(),
            "precision_config": matmul.PrecisionConfig(b_mx_scale=scales, b_microblock_size=mxfp4.BLOCK),
        }

    gate_up, down = (load(layer) for layer in experts[:2])
    activation = matmul.FusedActivation(
        matmul.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"), reduction_n=2), experts[2:]
    )

    def bind(x: Tensor, indices: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        order = indices.flatten().argsort(stable=True).int()
        counts, rows = indices.flatten().bincount(minlength=len(experts.down.bias)).int(), order // indices.shape[1]
        ragged = tensor.make_ragged_tensor_metadata(counts, len(order))

        def call() -> Tensor:
            hidden = matmul.matmul(
                x, a_ragged_metadata=ragged, gather_indx=rows, fused_activation=activation, **gate_up
            )
            return _mix(matmul.matmul(hidden, a_ragged_metadata=ragged, scatter_indx=order, **down), weights)

        return call

    return bind


PEERS: dict[str, Callable[[Experts], Layer]] = {
    "humming indexed": functools.partial(humming, layout="indexed"),
    "humming grouped": functools.partial(humming, layout="grouped_contiguous"),
    "triton_kernels 4 warps": functools.partial(triton_kernels, warps=4),
    "triton_kernels 8 warps": functools.partial(triton_kernels, warps=8),
    "bf16 grouped_mm": grouped_mm,
}

"""Accept a changed graph with EXPECTTEST_ACCEPT=1."""

import pytest
import torch
from expecttest import assert_expected_inline

from gptoss_compile.testing import snapshot
from helpers import EXPERT_WEIGHTS, pair, with_lora


def step(*disable, **adapters):
    """The layer after every pass."""
    model = pair(torch.bfloat16, {"disable": disable})[0]
    return snapshot(with_lora(model, **adapters) if adapters else model, after="last_layer")


@pytest.mark.oldest
def test_lora_on_attention_and_experts():
    assert_expected_inline(
        step(target_modules=["q_proj", "o_proj"], target_parameters=EXPERT_WEIGHTS),
        """\
v0 = gptoss._qkv_rope(in0, input_layernorm.weight, 1e-05, in1, in2, [q_proj.weight, k_proj.weight, v_proj.weight], [q_proj.bias, k_proj.bias, v_proj.bias], [None, None, None], [q_proj.lora_A.0.weight, None, None], [q_proj.lora_B.0.weight, None, None], [q_proj.lora_scaling.0, 0, 0], 0, False)
v1 = gptoss.sink_attention(v0[0], v0[1], v0[2], sinks, 0.25, causal=False, bias=in3)
v2 = gptoss._linear(v1, o_proj.weight, o_proj.bias, None, o_proj.lora_A.0.weight, o_proj.lora_B.0.weight, o_proj.lora_scaling.0, 0, False)
v3 = columns(v2, in4)
v4 = columns(in0, in4)
v5 = gptoss._norm_route(v3, v4, post_attention_layernorm.weight, 1e-05, router.weight, router.bias, 2, False)
v6 = permute(lora_B.0.weight, 2, 0, 1)
v7 = permute(lora_B.0.weight, 2, 0, 1)
v8 = gptoss._experts(v5[0], v5[4], v5[3], gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7, v5[1], [lora_A.0.weight, v7, lora_A.0.weight, v6], [lora_scaling.0, lora_scaling.0], False)""",
    )


@pytest.mark.oldest
def test_forward():
    assert_expected_inline(
        snapshot(pair(torch.bfloat16)[0]),
        """\
v0 = gptoss._rms_norm(in0, input_layernorm.weight, 1e-05)
v1 = linear(v0, q_proj.weight, q_proj.bias)
v2 = linear(v0, k_proj.weight, k_proj.bias)
v3 = linear(v0, v_proj.weight, v_proj.bias)
v4 = chunk(v1, 2, dim=-1)
v5 = mul(v4[0], in1)
v6 = mul(v4[1], in2)
v7 = sub(v5, v6)
v8 = mul(v4[1], in1)
v9 = mul(v4[0], in2)
v10 = add(v8, v9)
v11 = cat([v7, v10], dim=-1)
v12 = chunk(v2, 2, dim=-1)
v13 = mul(v12[0], in1)
v14 = mul(v12[1], in2)
v15 = sub(v13, v14)
v16 = mul(v12[1], in1)
v17 = mul(v12[0], in2)
v18 = add(v16, v17)
v19 = cat([v15, v18], dim=-1)
v20 = gptoss.sink_attention(v11, v19, v3, sinks, 0.25, causal=False, bias=in3)
v21 = linear(v20, o_proj.weight, o_proj.bias)
v22 = gptoss.add_rms_norm(v21, in0, post_attention_layernorm.weight, 1e-05)
v23 = linear(v22[0], router.weight, router.bias)
v24 = topk(v23, 2, dim=-1)
v25 = softmax(v24[0], dim=1, dtype=bfloat16)
v26 = gptoss.mxfp4_moe(v22[0], v24[1], v25, gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7)
v27 = add(v22[1], v26)""",
    )


@pytest.mark.oldest
def test_every_pass():
    assert_expected_inline(
        step(),
        """\
v0 = gptoss._qkv_rope(in0, input_layernorm.weight, 1e-05, in1, in2, [q_proj.weight, k_proj.weight, v_proj.weight], [q_proj.bias, k_proj.bias, v_proj.bias], [None, None, None], [None, None, None], [None, None, None], [0, 0, 0], 0, False)
v1 = gptoss.sink_attention(v0[0], v0[1], v0[2], sinks, 0.25, causal=False, bias=in3)
v2 = gptoss._linear(v1, o_proj.weight, o_proj.bias, None, None, None, 0, 0, False)
v3 = columns(v2, in4)
v4 = columns(in0, in4)
v5 = gptoss._norm_route(v3, v4, post_attention_layernorm.weight, 1e-05, router.weight, router.bias, 2, False)
v6 = gptoss._experts(v5[0], v5[4], v5[3], gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7, v5[1], [None, None, None, None], [0, 0], False)""",
    )


@pytest.mark.oldest
def test_without_qkv_and_router():
    assert_expected_inline(
        step("qkv", "router"),
        """\
v0 = gptoss._rms_norm(in0, input_layernorm.weight, 1e-05)
v1 = gptoss._linear(v0, q_proj.weight, q_proj.bias, None, None, None, 0, 0, False)
v2 = gptoss._linear(v0, k_proj.weight, k_proj.bias, None, None, None, 0, 0, False)
v3 = gptoss._linear(v0, v_proj.weight, v_proj.bias, None, None, None, 0, 0, False)
v4 = gptoss._rope(v1, v2, in1, in2)
v5 = gptoss.sink_attention(v4[0], v4[1], v3, sinks, 0.25, causal=False, bias=in3)
v6 = gptoss._linear(v5, o_proj.weight, o_proj.bias, None, None, None, 0, 0, False)
v7 = gptoss.add_rms_norm(v6, in0, post_attention_layernorm.weight, 1e-05)
v8 = gptoss._linear(v7[0], router.weight, router.bias, None, None, None, 0, 0, False)
v9 = topk(v8, 2, dim=-1)
v10 = softmax(v9[0], dim=1, dtype=bfloat16)
v11 = gptoss._experts(v7[0], v9[1], v10, gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7, v7[1], [None, None, None, None], [0, 0], False)""",
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [("rope_store", "_rope"), ("residual", "_experts"), ("linear", "_linear"), ("last_layer", "columns")],
)
@pytest.mark.oldest
def test_off_switch(name, call):
    assert f"{call}(" in step()
    assert f"{call}(" not in step(name)

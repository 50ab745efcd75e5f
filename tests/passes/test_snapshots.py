"""Accept a changed graph with EXPECTTEST_ACCEPT=1."""

import pytest
import torch
from expecttest import assert_expected_inline

from gptoss_compile.compile import graphs, kinds
from gptoss_compile.diagnostics.reporting import layer_inputs
from gptoss_compile.options import Options
from gptoss_compile.passes.render import layer_lines
from gptoss_compile.testing import snapshot
from helpers import EXPERT_WEIGHTS, pair, with_lora


def step(*disable, **adapters):
    """The layer after every pass."""
    model, stages = pair(torch.bfloat16)[0], []
    if adapters:
        with_lora(model, **adapters)
    mode, options = graphs.Mode(layer_inputs(model.model), None, False), Options(disable=frozenset(disable))
    graphs.build(kinds.LAYER, model.model.layers[1], mode, options, lambda _, graph: stages.append(layer_lines(graph)))
    return "\n".join(line.text for line in stages[-1])


@pytest.mark.oldest
def test_lora_on_attention_and_experts():
    assert_expected_inline(step(target_modules=["q_proj", "o_proj"], target_parameters=EXPERT_WEIGHTS), """""")


@pytest.mark.oldest
def test_forward():
    assert_expected_inline(
        snapshot(pair(torch.bfloat16)[0]),
        """\
v0 = linear(in0, q_proj.weight, q_proj.bias)
v1 = linear(in0, k_proj.weight, k_proj.bias)
v2 = linear(in0, v_proj.weight, v_proj.bias)
v3 = chunk(v0, 2, dim=-1)
v4 = mul(v3[0], in1)
v5 = mul(v3[1], in2)
v6 = sub(v4, v5)
v7 = mul(v3[1], in1)
v8 = mul(v3[0], in2)
v9 = add(v7, v8)
v10 = cat([v6, v9], dim=-1)
v11 = chunk(v1, 2, dim=-1)
v12 = mul(v11[0], in1)
v13 = mul(v11[1], in2)
v14 = sub(v12, v13)
v15 = mul(v11[1], in1)
v16 = mul(v11[0], in2)
v17 = add(v15, v16)
v18 = cat([v14, v17], dim=-1)
v19 = gptoss.sink_attention(v10, v18, v2, sinks, 0.25, causal=False, key_start=in3, key_end=in4, key_mask=in5)
v20 = linear(v19, o_proj.weight, o_proj.bias)
v21 = gptoss.add_rms_norm(v20, in6, post_attention_layernorm.weight, 1e-05)
v22 = linear(v21[0], router.weight, router.bias)
v23 = topk(v22, 2, dim=-1)
v24 = softmax(v23[0], dim=1, dtype=bfloat16)
v25 = gptoss.mxfp4_moe(v21[0], v23[1], v24, gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7)
v26 = gptoss.add_rms_norm(v25, v21[1], norm.weight, 1e-05)""",
    )


@pytest.mark.oldest
def test_every_pass():
    assert_expected_inline(
        step(),
        """\
v0 = gptoss._qkv_rope_store(in0, [q_proj.weight, k_proj.weight, v_proj.weight], [q_proj.bias, k_proj.bias, v_proj.bias], in1, in2, in3, in4, in5)
v1 = gptoss.sink_attention(v0, in3, in4, sinks, 0.25, causal=False, key_start=in6, key_end=in7)
v2 = gptoss._linear(v1, o_proj.weight, o_proj.bias)
v3 = columns(v2, in8)
v4 = columns(in9, in8)
v5 = gptoss._norm_route(v3, v4, post_attention_layernorm.weight, 1e-05, router.weight, router.bias, 2)
v6 = gptoss.mxfp4_moe(v5[0], v5[3], v5[2], gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7)
v7 = reshape_as(v6, v3)
v8 = gptoss.add_rms_norm(v7, v5[1], norm.weight, 1e-05)""",
    )


@pytest.mark.oldest
def test_without_qkv_and_router():
    assert_expected_inline(
        step("qkv", "router"),
        """\
v0 = gptoss._linear(in0, q_proj.weight, q_proj.bias)
v1 = gptoss._linear(in0, k_proj.weight, k_proj.bias)
v2 = gptoss._linear(in0, v_proj.weight, v_proj.bias)
v3 = gptoss._rope_store(v0, v1, v2, in1, in2, in3, in4, in5)
v4 = gptoss.sink_attention(v3, in3, in4, sinks, 0.25, causal=False, key_start=in6, key_end=in7)
v5 = gptoss._linear(v4, o_proj.weight, o_proj.bias)
v6 = gptoss.add_rms_norm(v5, in8, post_attention_layernorm.weight, 1e-05)
v7 = gptoss._linear(v6[0], router.weight, router.bias)
v8 = topk(v7, 2, dim=-1)
v9 = softmax(v8[0], dim=1, dtype=bfloat16)
v10 = gptoss.mxfp4_moe(v6[0], v8[1], v9, gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7)
v11 = gptoss.add_rms_norm(v10, v6[1], norm.weight, 1e-05)""",
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [("rope_store", "_rope"), ("residual", "_experts"), ("linear", "_linear"), ("last_layer", "columns")],
)
@pytest.mark.oldest
def test_off_switch(name, call):
    assert f"{call}(" in step()
    assert f"{call}(" not in step(name)

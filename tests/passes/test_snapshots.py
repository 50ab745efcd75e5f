"""Accept a changed graph with EXPECTTEST_ACCEPT=1."""

import pytest
import torch
from expecttest import assert_expected_inline

from gptoss_compile.generation.step import Tracer
from gptoss_compile.passes.render import layer_lines
from gptoss_compile.state import required_state
from gptoss_compile.testing import snapshot
from helpers import pair


def step(*disable):
    model, _ = pair(torch.bfloat16, {"disable": disable})
    graph = Tracer(model, required_state(model.model)).bind(model).graph
    return "\n".join(line.text for line in layer_lines(graph, 1))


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


def test_generation_step():
    assert_expected_inline(
        step(),
        """\
v0 = gptoss._qkv_rope_store(in0, [q_proj.weight, k_proj.weight, v_proj.weight], [q_proj.bias, k_proj.bias, v_proj.bias], in1, in2, in3, in4, in5)
v1 = size(in3, 3)
v2 = gptoss.sink_attention(v0, in3, in4, sinks, 0.25, causal=False, key_start=in6, key_end=in7)
v3 = gptoss._linear(v2, o_proj.weight, o_proj.bias)
v4 = gptoss._norm_route(v3, in8, post_attention_layernorm.weight, 1e-05, router.weight, router.bias, 2)
v5 = gptoss.mxfp4_moe(v4[0], v4[3], v4[2], gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7)
v6 = gptoss.add_rms_norm(v5, v4[1], norm.weight, 1e-05)""",
    )


def test_generation_step_without_qkv_and_router():
    assert_expected_inline(
        step("qkv", "router"),
        """\
v0 = gptoss._linear(in0, q_proj.weight, q_proj.bias)
v1 = gptoss._linear(in0, k_proj.weight, k_proj.bias)
v2 = gptoss._linear(in0, v_proj.weight, v_proj.bias)
v3 = gptoss._rope_store(v0, v1, v2, in1, in2, in3, in4, in5)
v4 = size(in3, 3)
v5 = gptoss.sink_attention(v3, in3, in4, sinks, 0.25, causal=False, key_start=in6, key_end=in7)
v6 = gptoss._linear(v5, o_proj.weight, o_proj.bias)
v7 = gptoss.add_rms_norm(v6, in8, post_attention_layernorm.weight, 1e-05)
v8 = gptoss._linear(v7[0], router.weight, router.bias)
v9 = topk(v8, 2, dim=-1)
v10 = softmax(v9[0], dim=1, dtype=bfloat16)
v11 = gptoss.mxfp4_moe(v7[0], v9[1], v10, gate_up_proj.blocks, gate_up_proj.scales, gate_up_proj_bias, down_proj.blocks, down_proj.scales, down_proj_bias, 1.702, 7)
v12 = gptoss.add_rms_norm(v11, v7[1], norm.weight, 1e-05)""",
    )


@pytest.mark.parametrize("name", ["rope_store", "linear"])
def test_off_switch(name):
    assert f"_{name}(" in step()
    assert f"_{name}(" not in step(name)

"""Accept a changed graph with EXPECTTEST_ACCEPT=1."""

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import pair

from gptoss_compile.generation.step import Tracer
from gptoss_compile.passes.render import layer_lines
from gptoss_compile.state import required_state
from gptoss_compile.testing import snapshot


def step(*disable):
    model, _ = pair(torch.bfloat16, {"disable": disable})
    graph = Tracer(model, required_state(model.model)).bind(model).graph
    return "\n".join(line.text for line in layer_lines(graph, 1))


def test_forward():
    assert_expected_inline(snapshot(pair(torch.bfloat16)[0]), """""")


def test_generation_step():
    assert_expected_inline(step(), """""")


def test_generation_step_without_qkv_and_router():
    assert_expected_inline(step("qkv", "router"), """""")


@pytest.mark.parametrize("name", ["rope_store", "linear"])
def test_off_switch(name):
    assert f"_{name}(" in step()
    assert f"_{name}(" not in step(name)

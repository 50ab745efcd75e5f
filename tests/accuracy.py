"""Assertions for the accuracy rule."""

import torch

from gptoss_compile.diagnostics.accuracy import FLOAT_TOLERANCE, MARGIN


def error(value, exact):
    value, exact = value.detach().cpu().double(), exact.detach().cpu().double()
    assert value.shape == exact.shape
    return ((value - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def assert_accurate(ours, stock, exact, measure=error, margin=MARGIN):
    assert ours.dtype == stock.dtype
    allowed = FLOAT_TOLERANCE if ours.dtype == torch.float32 else margin * measure(stock, exact)
    assert (found := measure(ours, exact)) <= allowed, f"the error is {found:.3g}, and {allowed:.3g} is allowed"


def widened(*values):
    """The same arguments on the CPU, with floats in fp64."""
    moved = (v.cpu() if isinstance(v, torch.Tensor) else v for v in values)
    return [v.double() if isinstance(v, torch.Tensor) and v.is_floating_point() else v for v in moved]

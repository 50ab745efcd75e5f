"""The accuracy rule: against a wider run, our error is at most 1.25 times stock's. In fp32 we agree to 1e-4."""

import torch

MARGIN = 1.25
FLOAT_TOLERANCE = 1e-4


def error(value, exact):
    value, exact = value.detach().cpu().double(), exact.detach().cpu().double()
    assert value.shape == exact.shape
    return ((value - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def median_error(value, exact):
    """Over tokens. A near tie in the router flips an expert now and then, in stock as in ours."""
    value, exact = value.detach().cpu().double(), exact.detach().cpu().double()
    assert value.shape == exact.shape
    assert value.isfinite().all()
    return ((value - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()


def assert_accurate(ours, stock, exact, measure=error, margin=MARGIN):
    assert ours.dtype == stock.dtype
    allowed = FLOAT_TOLERANCE if ours.dtype == torch.float32 else margin * measure(stock, exact)
    assert measure(ours, exact) <= allowed


def widened(*values):
    """The same arguments on the CPU, with floats in fp64."""
    moved = (v.cpu() if isinstance(v, torch.Tensor) else v for v in values)
    return [v.double() if isinstance(v, torch.Tensor) and v.is_floating_point() else v for v in moved]

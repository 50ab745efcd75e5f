"""The accuracy rule: against a wider run of the same weights, our error is at most 1.25 times stock's.

In fp32, where stock's own error is next to nothing, we agree with it to 1e-4.
"""

import torch
from torch import Tensor

MARGIN = 1.25
FLOAT_TOLERANCE = 1e-4


def median_error(value: Tensor, exact: Tensor) -> float:
    """Relative, over tokens: a near tie in the router flips an expert now and then, in stock as in ours."""
    value, exact = value.detach().float(), exact.detach().to(value.device, torch.float32)
    errors = (value - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)
    return float(errors.median()) if value.isfinite().all() else torch.inf


def allowed_error(stock_error: float, dtype: torch.dtype) -> float:
    return FLOAT_TOLERANCE if dtype.itemsize >= 4 else MARGIN * stock_error

"""Rounding dense experts to MXFP4 with torchao, which happens only on request."""

import torch
from torch import Tensor

from ..ops import mxfp4
from ..ops.packed import Packed, pack


def _round(weight: Tensor) -> tuple[Tensor, Tensor]:
    """One expert's [N, K] as blocks and scales."""
    try:
        from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    except ImportError as error:
        raise ImportError('experts="mxfp4" needs torchao: pip install torchao') from error
    scales, data = to_mx(weight.float().contiguous(), torch.float4_e2m1fn_x2, mxfp4.BLOCK, ScaleCalculationMode.EVEN)
    blocks = data.view(torch.uint8).view(len(weight), -1, mxfp4.BLOCK // 2)
    return blocks, scales.view(torch.uint8).view(blocks.shape[:2])


class Quantizer:
    """Packs weights [E, K, N], and remembers the relative error of each that had to be rounded."""

    def __init__(self) -> None:
        self.errors: list[float] = []

    def __call__(self, dense: Tensor) -> Packed | None:
        if (exact := pack(dense)) is not None or dense.shape[1] % mxfp4.BLOCK:
            return exact
        parts, wrong, whole = [], 0.0, 0.0
        for expert in dense.detach():
            if not expert.isfinite().all():
                raise ValueError("an expert weight holds NaN or infinity, which MXFP4 cannot express")
            parts.append(_round(expert.T))
            wrong += float((mxfp4.unpack(*parts[-1], torch.float32) - expert.T).square().sum())
            whole += float(expert.float().square().sum())
        self.errors.append((wrong / whole) ** 0.5)
        blocks, scales = (torch.stack(part) for part in zip(*parts, strict=True))
        return Packed(blocks, mxfp4.kernel_layout(scales), dense.dtype)

    def summary(self) -> str:
        if not self.errors:
            return ""
        errors = f"{sum(self.errors) / len(self.errors):.2%} on average and {max(self.errors):.2%} at most"
        return f"{len(self.errors)} expert weights were rounded to MXFP4, with a relative error of {errors}"

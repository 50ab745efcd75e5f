"""Rounding dense experts to MXFP4, which happens only on request.

A fine-tune moves a weight by far less than half a step, so the nearest value is the one that it began with. Experts so
close to MXFP4 are rounded up or down at random, without bias. Others go to the nearest value, which errs less.
"""

import math

import torch
from torch import Tensor

from ..ops import mxfp4
from ..ops.packed import Packed, empty_like, pack

TOP = mxfp4.MAGNITUDES[-1]
NEXT = 8.0  # The value above TOP, which needs the next scale.
LEAST_CLUSTERING = 0.03  # Rounding to the nearest loses about twice this share of a change.
Parts = tuple[Tensor, Tensor]  # Blocks and scales.


def _sizes(values: Tensor, scales: Tensor) -> Tensor:
    return values.abs() / mxfp4.powers(scales)[..., None]


def _encode(values: Tensor, sizes: Tensor, thresholds: Tensor | float) -> Tensor:
    places = mxfp4.places(sizes)
    return mxfp4.to_blocks(places.byte() + (places.frac_() > thresholds), values.signbit())


def _decode(parts: Parts) -> Tensor:
    return mxfp4.in_blocks(mxfp4.unpack(*parts, torch.float32))


def _nearest(values: Tensor) -> Parts:
    """Each block takes the better of the two scales around its largest value."""
    finest = mxfp4.finest_scales(values)
    fine, coarse = ((_encode(values, _sizes(values, scales), 0.5), scales) for scales in (finest, finest + 1))
    fine_error, coarse_error = ((_decode(parts) - values).square().sum(-1) for parts in (fine, coarse))
    widens = coarse_error < fine_error
    return coarse[0].where(widens[..., None], fine[0]), finest + widens


def _unbiased(values: Tensor) -> Parts:
    """Each value's expectation is the value itself. One that MXFP4 holds stays, unless its block's scale grows."""
    # Seeded by the values: the same draws in a second fine-tune would favour the weights that moved in the first.
    generator = torch.Generator(values.device).manual_seed(int(values.view(torch.int32).sum()) % (2**31 - 1))
    scales = mxfp4.finest_scales(values)
    sizes = _sizes(values, scales)
    excess = (sizes - TOP).clamp(min=0)
    # Clipping would be a bias. So a block takes the next scale as often as its largest value must round up, and then
    # each excess counts for the times when it is clipped too.
    chance = excess.amax(-1, keepdim=True) / (NEXT - TOP)
    widens = torch.empty_like(chance).uniform_(generator=generator) < chance
    sizes = ((sizes.clamp(max=TOP) + excess / chance) / 2).where(widens, sizes)
    return _encode(values, sizes, torch.empty_like(sizes).uniform_(generator=generator)), scales + widens[..., 0]


def _lies_close(values: Tensor) -> bool:
    """Whether the values cluster around those of MXFP4, by more than chance."""
    sizes = _sizes(values, mxfp4.finest_scales(values))
    share = mxfp4.places(sizes).frac_()
    # Any weight may have many values near zero, and exact ones say nothing about the rest.
    share = share[(sizes > mxfp4.MAGNITUDES[1] / 2) & (share > 0)]
    clustering = float((2 * math.pi * share).cos().sum())
    return clustering > max(LEAST_CLUSTERING * len(share), 3 * len(share) ** 0.5)


def _dot(first: Tensor, second: Tensor) -> float:
    return float((first * second).sum())


class Quantizer:
    """Packs weights [E, K, N], and keeps account of what rounding did to them."""

    def __init__(self) -> None:
        self.errors: list[float] = []  # Relative, for each weight.
        self.close = 0  # How many experts' matrices were rounded without bias.
        self.change = self.kept = 0.0  # Their squared distance from the nearest values, and how much of it stays.

    def __call__(self, dense: Tensor) -> Packed | None:
        if (exact := pack(dense)) is not None or dense.shape[1] % mxfp4.BLOCK:
            return exact
        packed, wrong, whole = empty_like(dense), 0.0, 0.0
        for expert, blocks, scales in zip(dense.detach(), packed.blocks, packed.scales, strict=True):
            values = mxfp4.in_blocks(expert.T)
            if not values.abs().amax() < 2.0**127:
                raise ValueError("an expert weight holds NaN, infinity or a value close to it, which MXFP4 cannot hold")
            blocks[:], scales[:] = parts = self._round(values)
            error = _decode(parts) - values
            wrong, whole = wrong + _dot(error, error), whole + _dot(values, values)
        self.errors.append((wrong / whole) ** 0.5 if whole else 0.0)
        return packed

    def _round(self, values: Tensor) -> Parts:
        nearest = _nearest(values)
        if not _lies_close(values):
            return nearest
        parts, start = _unbiased(values), _decode(nearest)
        self.close += 1
        change = values - start
        self.change += _dot(change, change)
        self.kept += _dot(_decode(parts).sub_(start), change)
        return parts

    def summary(self) -> str:
        if not self.errors:
            return ""
        errors = f"{sum(self.errors) / len(self.errors):.2%} on average and {max(self.errors):.2%} at most"
        text = f"{len(self.errors)} expert weights were rounded to MXFP4, with a relative error of {errors}"
        if self.change:
            text += (
                f". {self.close} of their matrices lay close to MXFP4, as after a fine-tune, and were rounded without "
                f"bias: {self.kept / self.change:.0%} of their change is kept, and their error is noise around it"
            )
        return text

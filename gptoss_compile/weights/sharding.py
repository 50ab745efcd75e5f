"""Packed experts under transformers' expert parallelism.

transformers keeps the exchange between ranks, and the biases as DTensors. A packed weight is this rank's slice alone.
"""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..passes.experts import WEIGHTS

PARTS = ("blocks", "scales")
UNROUNDED = "unrounded"  # A third part, under experts="qat", which only a trainer's checkpoint holds.


def plan_for_parts(model: Any) -> None:
    """Have transformers shard the checkpoint's blocks and scales as it would the dense weights."""
    settings = getattr(model.config, "distributed_config", None)
    if settings and max(settings.fsdp_size or 1, settings.pp_size or 1, getattr(settings, "dp_size", 1)) > 1:
        raise ValueError(
            "with packed experts, distributed_config takes only expert parallelism. "
            "For FSDP, load the model whole and call fully_shard with its experts in ignored_params"
        )
    held = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    model._ep_plan = {
        key + suffix: style
        for key, style in model._ep_plan.items()
        for suffix in ("", *(f"_{part}" for part in (*PARTS, UNROUNDED)))
        if (key + suffix).rpartition(".")[2] in held or not (suffix or key.endswith(WEIGHTS))
    }


def is_sliced(experts: Any) -> bool:
    return experts.num_experts < len(experts.down_proj_bias)


def own_slice(tensor: Tensor) -> Tensor:
    """A copy, because on the CPU a loaded slice is a view of the whole mapped file."""
    return tensor.to_local().clone() if isinstance(tensor, DTensor) else tensor


def as_whole(tensor: Tensor, bias: Tensor) -> Tensor:
    """If `tensor` has fewer experts than `bias`, the DTensor of which it is this rank's slice."""
    if isinstance(bias, DTensor) and not isinstance(tensor, DTensor) and len(tensor) < len(bias):
        return DTensor.from_local(tensor, bias.device_mesh, bias.placements)
    return tensor

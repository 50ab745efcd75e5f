"""The `torch.ops.gptoss.*` operators. Importing this package registers them. They know tensors and nothing else."""

from . import add_rms_norm, cpu, decode, linear_loss, masks, mxfp4, mxfp4_moe, paged_attention, sink_attention

__all__ = [
    "add_rms_norm",
    "cpu",
    "decode",
    "linear_loss",
    "masks",
    "mxfp4",
    "mxfp4_moe",
    "paged_attention",
    "sink_attention",
]

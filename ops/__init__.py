"""The `torch.ops.gptoss.*` operators. Importing this package registers them. They know tensors and nothing else."""

from . import attention, cpu, flops, linear, loss, markers, moe, mxfp4, norm, sampling
from .attention import paged as paged

__all__ = ["attention", "cpu", "flops", "linear", "loss", "markers", "moe", "mxfp4", "norm", "sampling"]

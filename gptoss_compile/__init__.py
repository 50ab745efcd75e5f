"""Engine speed for the stock Hugging Face gpt-oss model. Importing this package registers `torch.ops.gptoss.*`."""

from .api import from_pretrained, optimize, restore
from .log import NotFusedError
from .reporting import Report, report

__all__ = ["NotFusedError", "Report", "from_pretrained", "optimize", "report", "restore"]

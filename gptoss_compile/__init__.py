"""Engine speed for the stock Hugging Face gpt-oss model. Importing this package registers `torch.ops.gptoss.*`."""

from . import backend as backend  # Registers it.
from .api import from_pretrained, optimize, restore
from .log import NotFusedError
from .reporting import Report, report
from .verification import Verification, verify

__all__ = ["NotFusedError", "Report", "Verification", "from_pretrained", "optimize", "report", "restore", "verify"]

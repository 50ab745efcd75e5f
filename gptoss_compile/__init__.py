"""Engine speed for the stock Hugging Face gpt-oss model. Importing this package registers `torch.ops.gptoss.*`."""

from . import legacy as legacy  # Lets old pickles find their modules.
from .api import from_pretrained, optimize, restore
from .compile import backend as backend  # Registers it.
from .diagnostics.log import NotFusedError
from .diagnostics.reporting import Report, report
from .diagnostics.verification import Verification, verify

__all__ = ["NotFusedError", "Report", "Verification", "from_pretrained", "optimize", "report", "restore", "verify"]

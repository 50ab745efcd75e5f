"""The modules that models pickled by the first release name, as aliases of today's code."""

import sys
import types
from typing import Any

from . import weights
from .generation import forward
from .runtime import model
from .weights import experts, saving


def _adapted_forward(module: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs)


MOVED: dict[str, dict[str, Any]] = {
    "forward": {"forward": model.forward},
    "loss": {"forward": forward.forward},
    "adapters": {"_forward": _adapted_forward},
    "saving": {"save_pretrained": saving.save_pretrained},
}
for name, functions in MOVED.items():
    vars(sys.modules.setdefault(f"{__package__}.{name}", types.ModuleType(f"{__package__}.{name}"))).update(functions)
vars(weights).update(move=experts.move)

"""What `optimize` keeps on a model, and how it is found again."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import GptOssModel, GptOssPreTrainedModel

from .log import Log
from .options import Options

if TYPE_CHECKING:
    from .hf.backbone import Backbone
    from .hf.generate_batch import Manager
    from .hf.outside import Outside
    from .runtime.cuda_graphs import CudaGraphCache

ATTRIBUTE = "_gptoss_compile"


@dataclass
class Original:
    """What `restore` puts back."""

    trainable: set[str] = field(default_factory=set)  # The expert weights that packing froze, by path.


@dataclass
class Kept:
    """What is made on first use. It holds on to weights and to a device's memory."""

    backbone: "Backbone | None" = None
    outside: "Outside | None" = None
    graphs: dict[object, list["CudaGraphCache"]] = field(default_factory=dict)  # Those not in use, for each stream.
    rehearsed: set[object] = field(default_factory=set)
    manager: "Manager | None" = None

    def let_go_of_weights(self) -> None:
        """Runs for other settings, and a CPU's tapes, would keep replaced weights alive. CUDA graphs hold none."""
        if self.backbone:
            self.backbone.plan.places.clear()
        self.graphs.pop((torch.device("cpu"), None), None)


@dataclass
class State:
    options: Options
    original: Original
    log: Log = field(default_factory=Log)
    kept: Kept = field(default_factory=Kept)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model keeps nothing of the original's runs."""
        from . import _revive

        return _revive, ("state", vars(self.options), vars(self.original))


def parts_of(model: Any) -> tuple[Any, Any]:
    """The outermost stock model inside any wrappers, and its backbone. They are one object if there is no head."""
    if not isinstance(model, nn.Module):
        hint = " To load a checkpoint, use gptoss_compile.from_pretrained." if isinstance(model, str) else ""
        raise TypeError(f"expected a gpt-oss model, not {type(model).__name__}.{hint}")
    backbones = [module for module in model.modules() if isinstance(module, GptOssModel)]
    if len(backbones) != 1:
        raise TypeError(f"expected one gpt-oss model, but {type(model).__name__} holds {len(backbones) or 'none'}")
    return next(module for module in model.modules() if isinstance(module, GptOssPreTrainedModel)), backbones[0]


def state_of(backbone: nn.Module) -> State | None:
    return getattr(backbone, ATTRIBUTE, None)


def required_state(backbone: nn.Module) -> State:
    if (state := state_of(backbone)) is None:
        raise ValueError("this model is not optimized: call gptoss_compile.optimize(model) first")
    return state

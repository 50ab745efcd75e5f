"""The rest of a step that the `Engine` has started: user code, and the layers from there on, as stock calls them."""

import itertools
from typing import Any, NamedTuple

from torch import Tensor

from ..passes.stock import CACHE_ARGUMENT
from ..runtime.batch import Batch
from ..runtime.call import Call
from ..runtime.mask import masks_of
from .conditions import require
from .engine import Engine, Taps


def taps_for(engine: Engine, output_hidden_states: Any) -> Taps:
    """Raises `NeedsStockLoop`."""
    if output_hidden_states is None or output_hidden_states is False:
        return ()
    require(output_hidden_states is True, "output_hidden_states selects layers")
    require(not engine.cut, f"output_hidden_states is on, and {engine.cut}")
    require(getattr(engine.model.config, "tie_last_hidden_states", None) is not False, "the last state is untied")
    return tuple(range(len(engine.layers) + 1))


class Step(NamedTuple):
    """One token for each row. It has run no user code, and written only slots that the cache does not count."""

    engine: Engine
    batch: Batch
    results: list[Tensor]

    def finish(
        self, mask: Tensor | None, arguments: dict[str, Any], logits_to_keep: int = 1
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """The logits [B, 1, vocabulary], and any hidden states. `arguments` are those that stock gives each layer."""
        engine, (first, *rest) = self.engine, self.results
        if engine.cut:
            hidden = self._through_user_code(mask, arguments)
            if (logits := engine.after_layers(hidden)) is None:
                logits = engine.model.lm_head(engine.model.model.norm(hidden)[:, -logits_to_keep:])
            return logits, None
        self._advance()
        if not rest:
            return first[:, None], None
        states = rest[0].view(len(first), len(engine.layers) + 1, 1, -1)
        return first[:, None], states.transpose(0, 1).contiguous().unbind()

    def _advance(self) -> None:
        for layer in self.batch.layers[: len(self.engine.layers)]:
            layer.advance(1)

    def _through_user_code(self, mask: Tensor | None, arguments: dict[str, Any]) -> Tensor:
        backbone, cache = self.engine.model.model, arguments[CACHE_ARGUMENT]
        hidden, *angles, positions = (x[:, None] for x in self.results)
        call = Call(backbone, self.engine.state, (len(hidden), 1), cache, mask, None)
        call.opened, call.cache, call.batch, call.turn = True, cache, self.batch, len(self.engine.layers) - 1
        self._advance()
        if (given := arguments.get("position_ids", positions)) is None:
            given = positions[:1]  # Stock makes one row of them for all.
        shared = {"position_embeddings": tuple(x[: len(given)] for x in angles)} | arguments | {"position_ids": given}
        shared |= {name: False for name in self.engine.flags if shared.get(name) is None}
        with masks_of(call, hidden) as masks:
            for index, layer in itertools.islice(enumerate(backbone.layers), len(self.engine.layers), None):
                seen = masks[call.kinds[index]]
                if call.ahead:
                    call.ahead -= 1
                else:
                    hidden = layer(hidden, attention_mask=seen, **shared)
        return hidden

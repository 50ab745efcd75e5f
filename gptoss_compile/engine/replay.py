"""The runs of one forward as CUDA graphs."""

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..compile.modules import Attend
from ..runtime.cuda_graphs import Buffer, CudaGraphCache, bucket
from .batch import Batch, pinned
from .plan import KEYS, POSITIONS, QUERIES, Piece, Run


class Replay:
    def __init__(
        self, graphs: CudaGraphCache, batch: Batch, shape: tuple[int, ...], windows: tuple[int | None, ...]
    ) -> None:
        self.graphs, self.batch, self.shape, self.windows = graphs, batch, shape, windows
        self.size = size = bucket(len(batch.table))
        self.form = repr((size, batch.length_in(size), batch.stores, batch.cache is None, windows))
        self.started: dict[str, dict[str, Buffer]] = {}
        graphs.load((batch.number, size), lambda: pinned(batch.numbers(size), batch.device))

    def _body(self, run: Run, values: dict[str, Tensor]) -> dict[str, Tensor]:
        batch, tables = self.batch, self.batch.split(self.graphs.numbers, self.size)

        def attend(piece: Piece) -> Attend:
            index: Any = piece.attention.layer_idx
            paged = batch.paged(tables, batch.length_in(self.size), index, self.windows[index])

            def watched(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
                values[QUERIES], values[KEYS] = q.transpose(1, 2), k.transpose(1, 2)
                return paged(q, k, *rest)

            return watched

        run.compute(values, (1, self.size), attend)
        return {name: values[name] for name in run.writes}

    def _key(self, run: Run, values: dict[str, Any]) -> Hashable:
        """Positions may be fractions. The traces fix every other input's dtype."""
        return run.identity, self.form, run.rotary and values[POSITIONS].dtype

    def _results(self, run: Run, values: dict[str, Any]) -> dict[str, Buffer]:
        key, body = self._key(run, values), functools.partial(self._body, run)
        return self.graphs.run(key, body, values, self.shape, self.size, run.reads)

    def start(self, run: Run, values: dict[str, Tensor]) -> None:
        """Launch a first run whose guard has not been checked. It counts only if the runner then asks for the same."""
        if self.graphs.has(self._key(run, values)) and run.guard and run.guard.is_memory_there():
            self.started[run.identity] = self._results(run, values)

    def __call__(self, run: Run, values: dict[str, Tensor | Buffer]) -> None:
        values |= self.started.pop(run.identity, {}) or self._results(run, values)

"""A step of a caller's own loop: one more token for each row of a `DynamicCache`, and nothing asked for but logits.

Such a loop waits for each token, so the device would idle while the model is looked over. We therefore guess that the
step is like the last, launch its first graph, and look afterwards. A wrong guess has only written a slot that the
cache does not count yet.
"""

import contextlib
import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, GptOssForCausalLM
from transformers.modeling_outputs import MoeCausalLMOutputWithPast as Outputs

from ..compile.guard import checked_once, thread_state
from ..engine.batch import Batch
from ..engine.plan import IDS, POSITIONS, Place
from ..engine.replay import Replay
from ..engine.runner import Runner
from ..log import Fallback, require
from ..passes.stock import CACHE_ARGUMENT
from ..runtime.cuda_graphs import Lease
from .attention import CACHE_NAMES, are_plain, cache_of
from .backbone import gate, padded_call
from .cache import are_views
from .context import PaddedCall
from .outside import Outside
from .recording import RECORDING_FLAGS
from .steps import NOT_RECORDED, Steps

GUESSES_ON = {"cuda"}  # A CPU would only do the same work sooner.
PLAIN = NOT_RECORDED | {"use_cache": True, "return_dict": True, "inputs_embeds": None, "labels": None}
# The layers get the flags that the model's forward names, even if its caller passed none.
ALWAYS_PASSED_ON = dict.fromkeys(NOT_RECORDED.keys() & inspect.signature(GptOssForCausalLM.forward).parameters, False)


def _is_plain(named: dict[str, Any]) -> bool:
    ids, positions, keep = named.get("input_ids"), named.get("position_ids"), named.get("logits_to_keep", 0)
    caches = [named[name] for name in named.keys() & CACHE_NAMES]
    if torch.is_grad_enabled() or [*map(type, caches)] != [DynamicCache] or not caches[0].get_seq_length():
        return False
    if not (type(ids) is Tensor and ids.shape[1:] == (1,) and type(keep) is int and keep >= 0):
        return False
    if not (positions is None or (are_plain(positions) and positions.shape in (ids.shape, (1, 1)))):
        return False
    others = named.keys() - {"input_ids", "attention_mask", "position_ids", "logits_to_keep", *CACHE_NAMES}
    is_near = positions is None or positions.device == ids.device
    return is_near and all(name in PLAIN and (named[name] is None or named[name] is PLAIN[name]) for name in others)


class Guess(NamedTuple):
    batch: Batch
    positions: Tensor | None  # If the caller leaves them to us.
    mode: tuple[object, ...]
    # A cache must not keep the model's weights alive.
    first: "weakref.ref[Place]"
    outside: "weakref.ref[Outside]"


def _replay(lease: Lease, batch: Batch) -> Replay:
    """Making one uploads the batch."""
    assert batch.cache
    return Replay(lease.on(batch.device), batch, (len(batch.table), 1), batch.cache.layout.windows)


def _positions(past: int, device: torch.device) -> Tensor:
    return torch.arange(past, past + 1, device=device)[None]


def _guess(runner: Runner, outside: Outside, has_positions: bool) -> Guess | None:
    if not (runner.replay and (batch := runner.replay.batch.following()) and batch.device.type in GUESSES_ON):
        return None
    _replay(runner.lease, batch)
    positions = None if has_positions else _positions(int(batch.past[0]), batch.device)
    return Guess(batch, positions, runner.mode, weakref.ref(runner.first), weakref.ref(outside))


def _start(steps: Steps, named: dict[str, Any], lease: Lease) -> Replay:
    """Launch the guess, and put its positions in `named`. Raises `Fallback` if it is plainly wrong, or unsafe."""
    ids, mask, layers = named["input_ids"], named.get("attention_mask"), cache_of(named).layers
    if not ((rows := vars(layers[0]).get("rows")) and rows.guess):
        raise Fallback("there is no guess")
    (batch, ours, mode, first, outside), rows.guess = rows.guess, None
    positions = ours if named.get("position_ids") is None else named["position_ids"]
    require(positions is not None, "the caller gave the positions until now")
    require(not (steps.invariant and mask is not None and positions is ours), "the positions follow from the mask")
    require(
        len(ids) == len(batch.table) and are_views(layers, range(len(layers)), rows, int(batch.past[0])), "other rows"
    )
    require(thread_state() == mode and not (ids.is_cuda and torch.cuda.is_current_stream_capturing()), "another mode")
    # An id that only another embedding has would end the process.
    require(steps.outside is outside() and outside().looks_up(ids), "the embedding may have changed")
    if not ((place := first()) and place.run and place.run.embedding):
        raise Fallback("no graph takes the ids")
    # Reading the mask later would wait for the graph.
    named |= {"position_ids": positions, "attention_mask": mask.cpu() if type(mask) is Tensor else mask}
    (replay := _replay(lease, batch)).start(place.run, {IDS: ids[..., None], POSITIONS: positions[..., None]})
    return replay


def _step(steps: Steps, named: dict[str, Any], lease: Lease) -> Outputs | None:
    ids, cache, started = named["input_ids"], cache_of(named), None
    has_positions = named.get("position_ids") is not None
    with checked_once():
        with contextlib.suppress(Fallback):
            started = _start(steps, named, lease)
        if not ((outside := steps.unobserved()) and outside.returns_only_logits):
            return None
        backbone = steps.backbone
    if not isinstance(call := padded_call(backbone, False, named), PaddedCall):
        return None
    positions, call.gate = named.get("position_ids"), gate.get()
    positions = _positions(call.past, ids.device) if positions is None else positions
    use_cache = named.get("use_cache") or backbone.use_cache
    given = {"position_ids": positions, CACHE_ARGUMENT: cache, "use_cache": use_cache} | ALWAYS_PASSED_ON
    given |= {flag: named[flag] for flag in RECORDING_FLAGS if flag in named and flag not in given}
    runner = backbone.runner(given, named["attention_mask"], backbone.rotary)
    runner.lease, runner.pauses = lease, False
    with contextlib.closing(call):
        if started and (batch := call.batch(cache, (), steps.like)) and batch.equals(started.batch):
            runner.replay = started
        logits = runner.logits(ids, outside)
        if call.rows and not gate.get():  # `generate` sets it, and does not wait for each token.
            call.rows.guess = _guess(runner, outside, has_positions)
    return Outputs(logits=logits, **{CACHE_ARGUMENT: cache})


def step(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs | None:
    """The model's outputs, or None if these arguments ask for something else."""
    named = dict(zip(("input_ids", "attention_mask"), args, strict=False), **kwargs)
    if len(named) < len(args) + len(kwargs) or not _is_plain(named):
        return None
    with contextlib.closing(Lease((steps := Steps(model)).state)) as lease:
        return _step(steps, named, lease)

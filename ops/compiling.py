"""Compiling Triton kernels side by side, and again if what the cache holds is damaged.

A rehearsal runs code with every launch turned into a compilation, so its results are garbage.
"""

import contextvars
import functools
import logging
import os
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

PATIENCE = 3.0  # Seconds between progress lines.
UNLOADABLE = (OSError, ValueError, KeyError, RuntimeError, ImportError)  # By which of a cached kernel's files is bad.
logger = logging.getLogger("transformers.gptoss_compile")  # So that transformers' handler and verbosity apply.
_rehearsing = contextvars.ContextVar("rehearsing", default=False)
is_rehearsal = _rehearsing.get
_replaced: list[Any] = []  # Triton unloads a kernel that it drops, but a CUDA graph may still launch it.


@contextmanager
def progress(line: Callable[[], str]) -> Iterator[None]:
    """Log a line every few seconds, for as long as the block takes."""
    done = threading.Event()

    def tell() -> None:
        while not done.wait(PATIENCE):
            logger.warning(f"gptoss_compile: {line()}")

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class _Compilers(ThreadPoolExecutor):
    """They also load each kernel, for which Triton builds a launcher with the C compiler."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(os.cpu_count())
        self.device, self.jobs = device, list[Future[Any]]()

    def _load(self, build: Callable[[], Any]) -> Any:
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()  # Gives this thread the device's context.
            (kernel := _whole(build()))._init_handles()
        return kernel

    def submit(self, build: Callable[[], Any]) -> Future[Any]:  # type: ignore[override]
        self.jobs.append(super().submit(self._load, build))
        return self.jobs[-1]

    def __str__(self) -> str:
        return f"compiling GPU kernels, {sum(job.done() for job in self.jobs)} of {len(self.jobs)} done"


@contextmanager
def rehearsal(device: torch.device) -> Iterator[None]:
    """When it ends, the kernels that the block would have launched are ready. Failures wait for the real launch."""
    from triton.runtime._async_compile import AsyncCompileMode, active_mode

    pool, token, outer = _Compilers(device), _rehearsing.set(True), active_mode.set(None)
    # Triton changes the warning filters as it compiles, and threads that do so together do not put them back.
    with warnings.catch_warnings(), progress(pool.__str__):
        try:
            with AsyncCompileMode(pool, ignore_errors=True):
                yield
        finally:
            active_mode.reset(outer)  # Triton 3.6 leaves it set if its wait is interrupted.
            _rehearsing.reset(token)
            pool.shutdown(cancel_futures=True)


@functools.cache
def _warn_of_damage() -> None:
    warnings.warn("gptoss_compile: a kernel in Triton's cache could not be loaded, and was rebuilt", stacklevel=1)


def _whole(compiled: Any) -> Any:
    """The driver is not told a binary's length, and may crash on one that was cut short. ELF's tables end it."""
    binary = compiled.kernel
    if b"\x7fELF".startswith(binary[:4]):
        *starts, size, count, other_size, other_count = struct.unpack_from("<32x2Q6x4H", binary.ljust(64, b"\xff"))
        if len(binary) < max(starts[0] + size * count, starts[1] + other_size * other_count):
            raise OSError(f"the binary of {compiled.name} is cut short")
    return compiled


def _checked(do_compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    compiled = do_compile(*args, **kwargs)
    return compiled if compiled is None or hasattr(compiled, "result") else _whole(compiled)  # Or it is a future.


def run_repairing(kernel: Any, run: Callable[[], Any]) -> None:
    """If `run` fails, call it again with the caches ignored and overwritten. An error of another cause comes back."""
    import triton

    if not isinstance(kernel, triton.JITFunction):  # The interpreter has no cache.
        return run()
    if "_do_compile" not in vars(kernel):
        kernel._do_compile = functools.partial(_checked, kernel._do_compile)
    try:
        run()
    except UNLOADABLE:
        _replaced.extend(kernel.device_caches.values())
        kernel.device_caches.clear()
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            run()
        _warn_of_damage()

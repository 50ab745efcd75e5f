"""Compiling the C++ beside this file for this processor, and keeping the library in torch.compile's cache.

It needs a compiler and nothing else: no headers of Python's or PyTorch's, and no OpenMP.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

FILES = ("simd", "dtypes", "threads", "dense", "packed", "routes", "norm", "rope", "attention")
FLAGS = (
    "-std=c++17", "-O2", "-shared", "-fPIC", "-fno-exceptions", "-fno-math-errno", "-fno-strict-aliasing",
    "-ffp-contract=off", "-pthread",
)  # fmt: skip
AVX2 = ("-DAVX2", "-mavx2", "-mfma", "-mf16c")
AVX512 = ("-DAVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c")
AVX_VNNI, AVX512_VNNI = ("-DVNNI", "-mavxvnni"), ("-DVNNI", "-mavx512vnni")
AVX512_VBMI, AVX512_BF16 = ("-DVBMI", "-mavx512vbmi"), ("-DBF16_PRODUCTS", "-mavx512bf16")
AVX512_EXTRAS = {"avx512_vnni": AVX512_VNNI, "avx512_vbmi": AVX512_VBMI, "avx512_bf16": AVX512_BF16}
NEON_DOT = ("-DNEON_DOT", "-march=armv8.2-a+dotprod")


class BuildError(Exception):
    """Why there is no library."""


def source() -> str:
    files = (Path(__file__).with_name(f"{name}.cpp") for name in FILES)
    return "".join(f'#line 1 "{file.name}"\n{file.read_text()}' for file in files)


def instruction_sets() -> list[tuple[str, ...]]:
    """The flags for this processor, and then those for a compiler that is older than it."""
    level, has = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities().get
    if level == "AVX512":
        extras = tuple(flag for name, flags in AVX512_EXTRAS.items() if has(name) for flag in flags)
        return [AVX512 + extras, AVX512] if extras else [AVX512]
    if level == "AVX2":
        return [AVX2 + AVX_VNNI, AVX2] if has("avx_vnni") else [AVX2]
    return [NEON_DOT, ()] if has("dot") else [()]


def _compiler() -> str:
    """The one that torch.compile would take, or else any."""
    from torch._inductor import config

    named = config.cpp.cxx if isinstance(config.cpp.cxx, list | tuple) else [config.cpp.cxx]
    names = [name for name in named if name]
    for name in [*names, "c++", "clang++"] if names == ["g++"] else names:
        if found := shutil.which(name):
            return found
    raise BuildError(f"there is no C++ compiler named {' or '.join(names)}")


def _cache() -> Path | None:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    try:
        return Path(cache_dir(), "gptoss_compile")
    except OSError:
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _cached(folder: Path, key: str) -> ctypes.CDLL | None:
    """A file is named after its bytes too, since loading one that was cut short can kill the process."""
    with contextlib.suppress(OSError):
        for file in folder.glob(f"{key}-*.so"):
            if file.stem == f"{key}-{_digest(file.read_bytes())}":
                return ctypes.CDLL(str(file))
    return None


def _keep(built: Path, folder: Path, key: str) -> None:
    """If the cache cannot be written, the next process builds again."""
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as beside:
            os.replace(shutil.copy(built, beside), folder / f"{key}-{_digest(built.read_bytes())}.so")


def _library(command: list[str], text: str) -> ctypes.CDLL:
    folder, key = _cache(), _digest(repr((command, platform.machine(), text)).encode())
    if folder and (library := _cached(folder, key)):
        return library
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "kernels.so")
        done = subprocess.run([*command, "-o", built, "-x", "c++", "-"], input=text, capture_output=True, text=True)
        if done.returncode:
            errors = (line for line in done.stderr.splitlines() if "error" in line)
            raise BuildError(f"the C++ compiler failed: {next(errors, f'status {done.returncode}')}")
        if folder:
            _keep(built, folder, key)
        return (folder and _cached(folder, key)) or ctypes.CDLL(str(built))


def _with_openmp(library: ctypes.CDLL) -> ctypes.CDLL:
    """The workers take their cores from PyTorch's OpenMP threads, if it has any. Each runtime has GCC's entry point."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    ctypes.c_void_p.in_dll(library, "start_team").value = ctypes.cast(start, ctypes.c_void_p).value
    return library


def load() -> ctypes.CDLL:
    compiler, text = _compiler(), source()
    *newer, plainest = ([compiler, *FLAGS, *flags] for flags in instruction_sets())
    try:
        for command in newer:
            with contextlib.suppress(BuildError):
                return _with_openmp(_library(command, text))
        return _with_openmp(_library(plainest, text))
    except OSError as error:
        raise BuildError(str(error)) from error

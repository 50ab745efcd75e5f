"""Where Triton's interpreter differs from its compiler."""

import numpy as np
import torch


def patch_once_a_launch(monkeypatch):
    """It patches all of `triton.language` again for each call of a helper, which takes most of a kernel's time."""
    from triton.runtime import interpreter

    stock_patch, stock_launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch(function):
        if function.__module__ in patched:
            return interpreter._LangPatchScope()
        patched.add(function.__module__)
        return stock_patch(function)

    def launch(self, *args, **options):
        patched.clear()
        return stock_launch(self, *args, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)


def correct(monkeypatch):
    """It holds bf16 as raw uint16, multiplies those as integers and truncates when it converts.

    It also gives a comparison of two scalars their dtype, and newer versions then refuse the result as a mask.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock_dot, stock_cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl
    stock_splat = InterpreterBuilder.create_splat

    def splat(self, kind, scalar):
        return stock_splat(self, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return stock_cast(self, widen(source), dtype)
        rounded = torch.tensor(widen(source).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    patch_once_a_launch(monkeypatch)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_splat", splat)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda s, a, b, *r: stock_dot(s, widen(a), widen(b), *r))

"""Where Triton's interpreter differs from its compiler."""

import numpy as np
import torch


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

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_splat", splat)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda s, a, b, *r: stock_dot(s, widen(a), widen(b), *r))

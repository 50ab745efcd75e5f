"""Triton's interpreter holds bf16 as raw uint16: it multiplies those as integers and truncates when it converts."""

import numpy as np
import torch


def teach_bf16(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock_dot, stock_cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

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
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda s, a, b, *r: stock_dot(s, widen(a), widen(b), *r))

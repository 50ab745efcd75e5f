import pytest
import torch
from accuracy import error

from gptoss_compile.ops.sink_attention.mask import Mask
from gptoss_compile.ops.sink_attention.reference import reference

PAGE, HEADS, KV_HEADS, HEAD = 12, 6, 2, 16


def batch(requests, window, dtype):
    """Arguments for requests given as (past, new), with NaN in every unused slot, and each request's exact result."""
    sinks, cache = torch.randn(HEADS).to(dtype), torch.full((2, 60 * PAGE, KV_HEADS, HEAD), torch.nan, dtype=dtype)
    free, starts, tokens, news, exact = (torch.randperm(60) * PAGE).tolist(), [], [], [], []
    for past, new in requests:
        q, (k, v) = torch.randn(1, HEADS, new, HEAD).to(dtype), torch.randn(2, 1, KV_HEADS, past + new, HEAD).to(dtype)
        pages = [free.pop() for _ in range(0, min(past, window or past), PAGE)]
        for position in range(past):
            page, offset = divmod(position % (window or past), PAGE)
            cache[:, pages[page] + offset] = torch.cat([k, v])[:, :, position]
        tokens += [(len(tokens), past, len(starts))] * new
        starts += pages
        news.append((q, k[:, :, past:], v[:, :, past:]))
        exact.append(reference(q.double(), k.double(), v.double(), sinks.double(), 0.3, Mask(True, window)))
    inputs = [torch.cat(parts, 2) for parts in zip(*news, strict=True)]
    return [*inputs, sinks, 0.3, *cache, torch.tensor(starts), *torch.tensor(tokens).T, PAGE, window], torch.cat(
        exact, 2
    )


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("window", [None, 17])
@pytest.mark.parametrize("requests", [[(150, 1), (0, 1), (5, 2)], [(0, 43), (70, 1), (12, 1), (30, 25), (1, 1)]])
def test_each_request_is_as_if_alone(device, requests, window, dtype, allowed):
    arguments, exact = batch(requests, window, dtype)
    arguments = [x.to(device) if torch.is_tensor(x) else x for x in arguments]
    assert error(torch.ops.gptoss._paged_attention(*arguments), exact) < allowed


def test_opcheck():
    torch.library.opcheck(
        torch.ops.gptoss._paged_attention,
        tuple(x.nan_to_num() if torch.is_tensor(x) else x for x in batch([(20, 3)], 8, torch.float32)[0]),
    )

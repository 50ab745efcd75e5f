import pytest
import torch
from accuracy import assert_accurate, widened

from gptoss_compile.ops import loss

op = torch.ops.gptoss._linear_loss


def inputs(device, tokens, vocabulary, dtype):
    targets = torch.randint(vocabulary, (tokens,), device=device)
    targets[::3] = -100
    return (
        torch.randn(tokens, 24, device=device).to(dtype),
        torch.randn(vocabulary, 24, device=device).to(dtype),
        targets,
    )


def stock(x, weight, targets):
    logits = x @ weight.T
    return torch.nn.functional.cross_entropy(
        logits.to(torch.promote_types(x.dtype, torch.float32)), targets, reduction="none"
    )


def results(function, x, weight, targets):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    losses = function(x, weight, targets)
    return losses.to(x.dtype), *torch.autograd.grad(losses.square().sum(), (x, weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_losses_and_gradients_over_chunks(device, dtype, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 1)
    args = inputs(device, 140, 4500, dtype)
    ours = results(lambda *a: op(*a, -100)[0], *args)
    for found in zip(ours, results(stock, *args), results(stock, *widened(*args)), strict=True):
        assert_accurate(*found)


def test_a_nearly_full_device_gets_smaller_chunks(device, monkeypatch):
    args, granted, new_empty = inputs(device, 700, 300, torch.float32), [], torch.Tensor.new_empty

    def scarce(self, *size, **options):
        if size[1:] == (300,):
            if size[0] > 200:
                raise torch.OutOfMemoryError
            granted.append(size[0])
        return new_empty(self, *size, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", scarce)
    ours = results(lambda *a: op(*a, -100)[0], *args)
    assert granted == [175, 175]  # Once for the loss, and once for its gradients.
    for found in zip(ours, results(stock, *args), results(stock, *widened(*args)), strict=True):
        assert_accurate(*found)


def test_opcheck_and_gradcheck():
    x, weight, targets = inputs("cpu", 5, 11, torch.float64)
    assert set(torch.library.opcheck(op, (x.requires_grad_(), weight, targets, -100)).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(lambda *a: op(*a, targets, -100)[0], (x, weight.requires_grad_()))

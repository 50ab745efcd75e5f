import pytest
import torch

from gptoss_compile.ops import host


@pytest.mark.gpu
def test_a_tensor_on_the_host_passes_for_the_cards_until_it_is_dropped():
    source, pinned = torch.randn(5, 1031).bfloat16().T, len(host._addresses)
    on_card = source.cuda()
    allocated = torch.cuda.memory_allocated()
    moved = host.on_host(source, on_card.device)
    assert torch.cuda.memory_allocated() <= allocated
    assert (moved.device, moved.stride()) == (on_card.device, source.stride())
    assert host.is_on_host(moved[1:])
    assert not host.is_on_host(moved.clone())
    assert torch.equal(moved.clone(), on_card)
    assert torch.equal(moved + 1, on_card + 1)
    del moved
    assert len(host._addresses) <= pinned

"""What a card has left for this process, which torch may have capped. Asking the driver is slow."""

import torch

BYTES_PER_WIDTH = 64  # A token's activations, for each unit of the hidden size.


def unreserved(device: torch.device) -> int:
    """In bytes, beside what torch's allocator holds."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free, allowed - torch.cuda.memory_reserved(device)))


def freed(device: torch.device) -> int:
    """`unreserved`, once the allocator has given back all that it can."""
    torch.cuda.empty_cache()
    return unreserved(device)


def unused(device: torch.device) -> int:
    """`unreserved`, and what the allocator holds for no tensor."""
    return unreserved(device) + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def fitting_tokens(device: torch.device, width: int) -> int:
    """How many to run at a time: a power of two whose activations take half of what is `unused`, at most."""
    return 1 << max((unused(device) // 2 // (BYTES_PER_WIDTH * width)).bit_length() - 1, 8)

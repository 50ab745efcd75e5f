"""What a card has left for this process, which torch may have capped. Asking the driver is slow."""

import torch


def unreserved(device: torch.device) -> int:
    """In bytes, beside what torch's allocator holds."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free, allowed - torch.cuda.memory_reserved(device)))


def cached(device: torch.device) -> int:
    """The bytes that torch's allocator holds and no tensor uses."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)

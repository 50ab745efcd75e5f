"""What a card has left for this process, which torch may have capped. Asking the driver is slow."""

import psutil
import torch

BYTES_PER_WIDTH = 64  # A token's activations, for each unit of the hidden size.
SPARE = 1 << 30  # Bytes for cuBLAS, kernels and CUDA graphs.


def unreserved(device: torch.device) -> int:
    """In bytes, beside what torch's allocator holds."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free, allowed - torch.cuda.memory_reserved(device)))


def unused(device: torch.device) -> int:
    """`unreserved`, and what the allocator holds for no tensor."""
    return unreserved(device) + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def fitting_tokens(device: torch.device, width: int, spoken_for: int = 0) -> int:
    """How many to run at a time: a power of two whose activations take half of the other `unused` bytes, at most."""
    return 1 << max((max(unused(device) - spoken_for, 0) // 2 // (BYTES_PER_WIDTH * width)).bit_length() - 1, 8)


def for_cache(device: torch.device, tokens: int, width: int, share: float | None) -> int:
    """The bytes that a pool of pages may grow to, beside steps of so many tokens. Growing holds one plane twice."""
    free = unused(device) if device.type == "cuda" else psutil.virtual_memory().available // 2
    return int(free * share) if share else int(max(free - SPARE - tokens * width * BYTES_PER_WIDTH, free / 4) * 0.9)

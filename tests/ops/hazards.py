"""Finding, in machine code, registers that a loop overwrites while Hopper's tensor cores may still read them."""

import re

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(.*?);")


def _overwrites(body):
    """Twice round the loop, with the first register of each product's operand, in the groups that are under way."""
    groups, started = [], []
    for line in body * 2:
        if line.startswith("HGMMA"):
            started += map(int, re.findall(r"^\S+ R\d+, R(\d+),", line))
            if "gsb0" in line:
                groups, started = [*groups, started], []
        elif wait := re.search(r"DEPBAR.LE gsb0, (\w+)", line):
            groups = groups[max(len(groups) - int(wait[1], 16), 0) :]
        elif (written := re.match(r"(?!ST|LDGSTS)\S+ R(\d+)", line)) and any(
            0 <= int(written[1]) - first < 4 for group in (*groups, started) for first in group
        ):
            return True
    return False


def has_hazard(sass):
    lines = {int(address, 16): line for address, line in INSTRUCTION.findall(sass)}
    jumps = ((int(jump[1], 16), at) for at, line in lines.items() if (jump := re.match(r"BRA.*(0x\w+)", line)))
    loops = ([line for at, line in lines.items() if start <= at <= end] for start, end in jumps if start < end)
    return any(_overwrites(body) for body in loops if not any(line.startswith("EXIT") for line in body))

"""The Python examples of the docs, with the small model in place of the published one."""

import re
from pathlib import Path

from gptoss_compile.cli import SMALL_MODEL

ROOT = Path(__file__).parents[1]


def examples(page):
    text = (ROOT / page).read_text().replace('"openai/gpt-oss-20b"', repr(SMALL_MODEL))
    return re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run(*blocks, **names):
    """The blocks share their variables, which are returned."""
    for block in blocks:
        exec(block, names)
    return names

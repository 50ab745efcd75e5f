"""`gptoss-compile`, leaving a file in the working folder for each of our ops that runs, in whichever process."""

import sys
from pathlib import Path

from gptoss_compile.cli import main
from gptoss_compile.ops import add_rms_norm, mxfp4_moe, paged_attention, sink_attention


def watch(name, definition):
    stock = definition._backend_fns[None]

    def run(*args, **kwargs):
        Path(f"{name}.ran").touch()
        return stock(*args, **kwargs)

    definition._backend_fns[None] = run


watch("sink_attention", sink_attention._forward)
watch("paged_attention", paged_attention.paged_attention)
watch("add_rms_norm", add_rms_norm.add_rms_norm)
watch("mxfp4_moe", mxfp4_moe.mxfp4_moe)

if __name__ == "__main__":
    sys.exit(main())

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import models
from gptoss_compile import optimize

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("ranks", "scenarios"),
    [(2, "expert_parallel each_bias_counts_once ddp fsdp"), pytest.param(4, "expert_parallel", marks=pytest.mark.slow)],
)
def test_ranks_match_one_process(tmp_path, ranks, scenarios):
    optimize(models.build("tiny", "cpu", torch.float32, num_local_experts=8)).save_pretrained(tmp_path / "source")
    path = os.pathsep.join([*map(str, HERE.parents[:2]), os.environ.get("PYTHONPATH", "")])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [*torchrun, f"--nproc-per-node={ranks}", HERE / "ranks.py", tmp_path, *scenarios.split()],
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stderr

"""Cards and machines on which the kernels cannot run. The card is made up."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from gptoss_compile.ops import launch, target

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    def made_up(capability):
        monkeypatch.setattr(target, "target_of", lambda _: target.Target(capability))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(target, "why_no_kernels", target.why_no_kernels.__wrapped__)
        return SimpleNamespace(is_cuda=True, dtype=torch.bfloat16, device=CARD)

    return made_up


def test_an_old_card_takes_the_portable_forms(card):
    assert not target.has_kernels(card(75))
    assert target.why_no_kernels(CARD).startswith("Tesla T4 is older than compute capability 8.0, so the ops run")


@pytest.mark.parametrize("error", [RuntimeError("Python.h: No such file"), PermissionError("Read-only file system")])
def test_where_triton_cannot_build_the_cause_is_named(card, error, monkeypatch):
    class Failing:
        def __getitem__(self, grid):
            raise error

    monkeypatch.setattr(launch, "probe_kernel", Failing())
    assert not target.has_kernels(card(90))
    assert f"Triton cannot build a kernel ({type(error).__name__}: {error})" in target.why_no_kernels(CARD)


def test_a_device_without_kernels_is_named():
    assert "none for mps, so the ops run their portable" in target.why_no_kernels(torch.device("mps"))


def test_the_probe_chooses_its_own_fusion(card, monkeypatch):
    """Triton 3.9 warns about a launch that does not."""
    launches = []
    monkeypatch.setattr(launch, "probe_kernel", {(1,): lambda _, **options: launches.append(options)})
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    assert target.has_kernels(card(90)) and launches == [{"enable_fp_fusion": True}]

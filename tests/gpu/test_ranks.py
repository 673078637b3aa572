"""Real processes under torchrun: on NCCL with one GPU each, and on gloo with one GPU for all."""

import os
import subprocess
import sys

import pytest
import torch

from tests.gpu.device import DEVICE, KIND

GPUS = min(torch.cuda.device_count(), 4) if DEVICE == "cuda" else 2


def run(*command, code=0):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=400)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr * code


def torchrun(count, *arguments, code=0):
    launcher = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"
    return run(*launcher, "-m", "tests.gpu.ranks", *arguments, code=code)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("HP_TIMEOUT", os.environ.get("HP_TIMEOUT", "180"))


# On the CPU every way to start a job comes to gloo, so one of each kind will do there.
JOBS = [(count, "hp") for count in sorted({1, GPUS})] + [(2, "gloo")] if DEVICE == "cuda" else [(GPUS, "hp")]
STARTS = ["cpu-first", "bare", "named", "device-mesh"] if DEVICE == "cuda" else ["device-mesh"]


@pytest.mark.parametrize("count, start", JOBS)
def test_a_rank_for_each_gpu_or_two_gloo_ranks_on_one(count, start, tmp_path):
    torchrun(count, start, tmp_path, "all")


@pytest.mark.parametrize("start", STARTS)
def test_however_the_job_was_started(start, tmp_path):
    torchrun(min(GPUS, 2), start, tmp_path, "briefly")


def test_the_job_ends_when_a_rank_raises_while_another_is_in_a_collective(tmp_path, monkeypatch):
    monkeypatch.setenv("HP_TIMEOUT", "3600")  # longer than `run` waits
    assert "ValueError: a bad batch" in torchrun(min(GPUS, 2), "hp", tmp_path, "raise", code=1)


@pytest.mark.skipif(KIND == "fake", reason="its contenders need Inductor's GPU kernels")
def test_the_benchmark_runs(capsys):
    output = run("-m", "benchmarks", "gpu-short" if DEVICE == "cuda" else "cpu-short")
    with capsys.disabled():
        print(output)
    assert "hp jit" in output and "peak memory" in output

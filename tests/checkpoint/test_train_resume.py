"""examples/train_resume.py loses a rank, resumes on another mesh, and keeps to plain torch's loss curve."""

import os
import re
import runpy
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from tests.pool import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
NAME, STEPS, LENGTH = "distilbert/distilgpt2", 5, 8
shared = runpy.run_path(str(EXAMPLES / "finetune_gpt2.py"))


def pretrained(folder):
    try:
        files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
        return huggingface_hub.snapshot_download(NAME, allow_patterns=files)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        warnings.warn(f"{NAME} can't be downloaded, so this test uses a tiny random GPT-2.", stacklevel=1)
        config = transformers.GPT2Config(n_layer=2, n_embd=24, n_head=6, vocab_size=384)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        transformers.ByT5Tokenizer().save_pretrained(folder)
        return folder


def plain_losses(folder):
    model, tokens = shared["load"](str(folder), (EXAMPLES / "lighthouse.txt").read_text(), print)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=4)
    for ids in shared["batches"](tokens, STEPS, LENGTH):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield loss.item()


def torchrun(ranks, tp, *arguments, kill_at=None):
    """The job's exit status, and its loss at each step."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-port", free_port()]
    command += [EXAMPLES / "train_resume.py", "--tp", tp, "--length", LENGTH, *arguments]
    env, losses = os.environ | {"HP_TIMEOUT": "120", "OMP_NUM_THREADS": "1"}, {}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=env) as job:
        for line in job.stdout:
            if found := re.search(r"is process (\d+)", line):
                victim = int(found[1])
            if found := re.match(r"step (\d+) loss (\S+)", line):
                losses[int(found[1])] = float(found[2])
                if int(found[1]) == kill_at:
                    os.kill(victim, signal.SIGKILL)
    return job.returncode, losses


@pytest.mark.xdist_group("gloo")
@pytest.mark.long
def test_a_killed_run_resumes_on_another_mesh(tmp_path):
    folder = pretrained(tmp_path / "model")
    arguments = tmp_path / "run", "--model", folder, "--steps", STEPS
    status, before = torchrun(4, 2, *arguments, "--save-every", 2, kill_at=3)
    assert status != 0 and list(before)[:3] == [1, 2, 3] and STEPS not in before
    status, after = torchrun(3, 3, *arguments)
    assert status == 0 and list(after) == [3, 4, 5]
    assert list((before | after).values()) == pytest.approx(list(plain_losses(folder)), abs=1e-4)

"""Run the benchmarks: all of them, or those named."""

import argparse
import importlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from benchmarks import blocks, harness, pipelines, small


def later(name: str) -> Any:
    """A module of suites that need transformers."""
    return importlib.import_module(f"benchmarks.{name}")


EAGER = ["hand", "DTensor", "hp eager", "hp jit"]
ALL = [*EAGER, "hand compiled", "DTensor compiled", "hp compiled"]
# By name: the number of ranks, whether they are real processes, and what each runs.
SUITES: dict[str, tuple[int, bool, Callable[[], None]]] = {
    "ops": (2, True, lambda: small.ops(15)),
    "moves": (2, True, lambda: small.moves(40)),
    "small": (2, True, lambda: blocks.run("small", ALL, 40, "cpu", True)),
    "small-alone": (2, False, lambda: blocks.run("small", ALL, 60, "cpu", False)),
    "medium": (2, True, lambda: blocks.run("medium", EAGER, 20, "cpu", True)),
    "medium-alone": (2, False, lambda: blocks.run("medium", EAGER, 20, "cpu", False)),
    "simulated": (4, False, lambda: blocks.run("medium", ["plain", "hp simulated"], 15, "cpu", False)),
    "llama": (2, True, lambda: later("training").tensor_parallel(15)),
    "decoding": (2, True, lambda: later("training").decoding(7)),
    "experts-small": (2, True, lambda: later("experts").run("small", 40)),
    "experts": (2, True, lambda: later("experts").run("medium", 15)),
    "pipeline-small": (2, True, lambda: pipelines.run("small", 40)),
    "pipeline": (2, True, lambda: pipelines.run("medium", 20)),
    "deep": (2, True, lambda: later("training").data_parallel("deep", 30)),
    "wide": (2, True, lambda: later("training").data_parallel("wide", 15)),
    "deep-memory": (2, True, lambda: later("training").peak_memory("deep")),
    "wide-memory": (2, True, lambda: later("training").peak_memory("wide")),
    "shapes": (2, True, lambda: later("training").new_shapes()),
    "long": (2, False, lambda: later("training").long_run(600)),
    "published": (1, False, lambda: later("published").run()),
    "predictions": (2, True, lambda: later("predictions").run(7)),
    "choices": (2, True, lambda: later("choices").measured(15)),
    "choices-large": (1, False, lambda: later("choices").predicted()),
    "gpu": (8, False, lambda: blocks.run("8b", ALL, 20, "cuda", False)),
    # These two only show that the benchmark runs.
    "gpu-short": (8, False, lambda: blocks.run("8b, 2 layers", [*EAGER, "hp compiled"], 10, "cuda", False)),
    "cpu-short": (2, False, lambda: blocks.run("small", EAGER, 2, "cpu", False)),
}
USUAL = [name for name in SUITES if name != "gpu" and not name.endswith("-short")]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default {', '.join(USUAL)}")
parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()
if unknown := set(options.suites) - SUITES.keys():
    parser.error(f"there is no suite {', '.join(sorted(unknown))}")
for name in options.suites or USUAL:
    ranks, real, suite = SUITES[name]
    if options.worker:
        warnings.simplefilter("ignore")
        harness.start(None if real else ranks)
        suite()
        dist.destroy_process_group()
    else:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if real else []
        command = [sys.executable, *launcher, "-m", "benchmarks", "--worker", name]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"})

"""Fine-tune an unmodified GPT-2 on four ranks, under a plan that hp chooses, beside plain torch.

python examples/finetune_gpt2.py                              # four simulated ranks
torchrun --nproc-per-node 4 examples/finetune_gpt2.py         # four processes
"""

import argparse
import collections
import copy
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

import hp

MODEL = "distilbert/distilgpt2"
RANKS = int(os.environ.get("WORLD_SIZE", 4))
BATCH, LENGTH, RATE, TOLERANCE = 4, 48, 2e-3, 1e-4
NO_DROPOUT: dict[str, Any] = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Can't read {path}: {error.strerror}. Give --text the path of a text file.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (see byte {error.start}). Save it again as UTF-8.")


def load(name: str, text: str, say: Callable[[str], None]) -> tuple[torch.nn.Module, list[int]]:
    """The model, and the text as its tokens."""
    try:
        if not Path(name).is_dir():
            huggingface_hub.hf_hub_download(name, "config.json")
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type != "gpt2":
            sys.exit(f"{name} is a {config.model_type} model, and this demo is for GPT-2. Try openai-community/gpt2.")
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
        return transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32, **NO_DROPOUT), tokens
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        if name != MODEL and isinstance(error.__cause__, huggingface_hub.errors.HfHubHTTPError):
            sys.exit(f"The Hub refused to give {name}. Check the name, or give --model a checkpoint's folder.")
        say(f"No network: can't download {name}. Going on with random weights, and the text's bytes as tokens.")
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **NO_DROPOUT)), list(text.encode())
    except (OSError, ValueError) as error:
        sys.exit(f"Can't load {name}: {error}\nGive --model a GPT-2 checkpoint's name on the Hub, or its folder.")


def batches(tokens: list[int], steps: int, length: int) -> torch.Tensor:
    """The text from its start, round and round."""
    return torch.tensor(tokens)[torch.arange(steps * BATCH * length) % len(tokens)].view(steps, BATCH, length)


def trainer(model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """An ordinary training step. It knows nothing of the mesh."""
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)

    def step(ids: torch.Tensor) -> torch.Tensor:
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a GPT-2 checkpoint: its name or folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"), help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    is_main = hp.Mesh((RANKS,), ("all",)).is_main
    say = lambda line: print(line, flush=True) if is_main else None
    text = read_text(options.text)
    if len(text.split()) < 2 and len(text.strip()) < 8:
        sys.exit(f"{options.text} has too little text to train on. Give it a sentence or more.")
    say(f"Loading {options.model} ...")
    model, tokens = load(options.model, text, say)
    data = batches(tokens, options.steps, min(LENGTH, model.config.n_positions))
    reference = trainer(copy.deepcopy(model)) if is_main else None

    say(f"Timing this machine, and choosing a plan for {RANKS} ranks ...")
    step = trainer(model)
    choice = hp.auto(step, data[0], mesh=RANKS, module=model)
    say(f"\n{choice}\n")
    mesh = hp.Mesh(choice.shape, choice.axis_names)
    hp.distribute_module(model, mesh, choice.plan, outputs=choice.outputs)
    sharded_step = hp.jit(hp.shard(mesh, choice.in_specs, choice.out_specs)(step))

    say(f"Training on {len(tokens):,} tokens, on {mesh}. The first step traces.\n")
    say("step    hp loss  torch loss  difference  hp seconds")
    worst = 0.0
    for number, ids in enumerate(data, 1):
        began = time.perf_counter()
        with hp.record() as log:
            loss = sharded_step(ids)
        seconds = time.perf_counter() - began
        if reference:
            want = reference(ids)
            difference = abs(loss.item() - want.item())
            worst = difference if not difference <= worst else worst
            say(f"{number:4} {loss.item():10.6f} {want.item():11.6f} {difference:11.1e} {seconds:11.1f}")

    mine = sum(hp.local_shards(weight)[0].nbytes for weight in model.parameters())
    say(f"\nParameters: {mine / 1e6:.1f} MB a rank, of {sum(w.nbytes for w in model.parameters()) / 1e6:.1f} MB.")
    say(f"One step has {len(log.collectives)} collectives and {len(log.fallbacks)} fallbacks:")
    groups = collections.defaultdict(list)
    for collective in log.collectives:
        groups[collective.kind, collective.axes].append(collective.nbytes)
    for (kind, axes), sizes in groups.items():
        say(f"  {len(sizes):3} x {kind} over {' and '.join(axes)}, {sum(sizes) / 1e6:.2f} MB a rank in all")
    if not worst <= TOLERANCE:
        sys.exit(f"The losses differ by {worst:.1e}, which is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()

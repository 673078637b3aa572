"""Fine-tune an unmodified GPT-2 on a 2x2 mesh with Megatron's plan, beside plain torch.

python examples/finetune_gpt2.py                              # four simulated ranks
torchrun --nproc-per-node 4 examples/finetune_gpt2.py         # four processes
"""

import argparse
import collections
import copy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

import hp
from hp import P

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH, RATE, TOLERANCE = 4, 48, 2e-3, 1e-4
NO_DROPOUT: dict[str, Any] = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
QKV = hp.Interleaved("tp", groups=3)
PLAN = {  # GPT-2 stores a weight as (in, out)
    r"c_attn\.weight$": P(None, QKV),
    r"c_attn\.bias$": P(QKV),
    r"c_fc\.weight$": P(None, "tp"),
    r"c_fc\.bias$": P("tp"),
    r"c_proj\.weight$": P("tp", None),
    r"wte\.weight$": P("tp", None),  # the vocabulary; the head is tied to it
}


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
            sys.exit(f"{name} is a {config.model_type} model, and this plan is GPT-2's. Try openai-community/gpt2.")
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

    mesh = hp.Mesh((2, 2), ("dp", "tp"))
    say = lambda line: print(line, flush=True) if mesh.is_main else None
    text = read_text(options.text)
    if len(text.split()) < 2 and len(text.strip()) < 8:
        sys.exit(f"{options.text} has too little text to train on. Give it a sentence or more.")
    say(f"Loading {options.model} ...")
    model, tokens = load(options.model, text, say)
    data = batches(tokens, options.steps, min(LENGTH, model.config.n_positions))
    reference = trainer(copy.deepcopy(model)) if mesh.is_main else None
    sharded_step = hp.jit(trainer(hp.distribute_module(model, mesh, PLAN)))

    say(f"Training on {len(tokens):,} tokens, on {mesh}. The first step traces.\n")
    say("step    hp loss  torch loss  difference  hp seconds")
    worst = 0.0
    for step, ids in enumerate(data, 1):
        began = time.perf_counter()
        with hp.record() as log:
            loss = sharded_step(hp.distribute(ids, mesh, P("dp")))
        seconds = time.perf_counter() - began
        if reference:
            want = reference(ids)
            difference = abs(loss.item() - want.item())
            worst = difference if not difference <= worst else worst
            say(f"{step:4} {loss.item():10.6f} {want.item():11.6f} {difference:11.1e} {seconds:11.1f}")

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

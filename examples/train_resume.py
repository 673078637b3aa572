"""Fine-tune a pretrained GPT-2 with FSDP and tensor parallelism. Kill it, and it resumes on any mesh.

torchrun --nproc-per-node 4 examples/train_resume.py run --tp 2     # a 2x2 mesh
torchrun --nproc-per-node 3 examples/train_resume.py run --tp 3     # goes on from the last save, on 1x3
python examples/train_resume.py run                                 # or on simulated ranks
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from finetune_gpt2 import LENGTH, NO_DROPOUT, batches, read_text

import hp
from hp import P

RATE, WARM_UP = 1e-4, 4
QKV = hp.Interleaved("tp", groups=3)
PLAN = {  # Megatron's. GPT-2 stores a weight as (in, out)
    r"c_attn\.weight$": P(None, QKV),
    r"c_attn\.bias$": P(QKV),
    r"c_fc\.weight$": P(None, "tp"),
    r"c_fc\.bias$": P("tp"),
    r"c_proj\.weight$": P("tp", None),
    r"wte\.weight$": P("tp", None),  # the vocabulary; the head is tied to it
}


def fetch(name: str) -> tuple[str, Any, Any]:
    """The model's folder, config and tokenizer. No weight is read yet."""
    try:
        files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model*.safetensors*"]
        folder = name if Path(name).is_dir() else huggingface_hub.snapshot_download(name, allow_patterns=files)
        config = transformers.AutoConfig.from_pretrained(folder, **NO_DROPOUT)
        if config.model_type != "gpt2":
            sys.exit(f"{name} is a {config.model_type} model, and this plan is GPT-2's. Try openai-community/gpt2.")
        return folder, config, transformers.AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        sys.exit(f"Can't load {name}: {error}\nGive --model a GPT-2 checkpoint's name on the Hub, or its folder.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="the folder to save in, and to resume from")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 checkpoint: its name or folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"), help="a UTF-8 file")
    parser.add_argument("--tp", type=positive, default=2, help="ranks along the tensor axis; FSDP gets the rest")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--save-every", type=positive, default=5)
    parser.add_argument("--length", type=positive, default=LENGTH, help="tokens in a sequence")
    options = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", 2 * options.tp))
    if ranks % options.tp:
        parser.error(f"--tp must divide the {ranks} processes")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    mesh = hp.Mesh((ranks // options.tp, options.tp), ("dp", "tp"))
    say = lambda line: print(line, flush=True) if mesh.is_main else None
    folder, config, tokenizer = fetch(options.model)
    tokens = tokenizer(read_text(options.text))["input_ids"]
    if len(tokens) < 2 or not 2 <= options.length <= config.n_positions:
        sys.exit(f"Give a text of two tokens or more, and a --length from 2 to {config.n_positions}.")
    data = batches(tokens, options.steps, options.length)

    with torch.device("meta"):  # no rank ever holds the whole model
        model = transformers.GPT2LMHeadModel(config)
    hp.distribute_module(model, mesh, hp.fsdp(model, "dp", PLAN))
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}

    if (options.checkpoint / ".metadata").exists():
        run = hp.load(options.checkpoint, run)
        say(f"Resuming after step {run['step']} on {mesh}. Rank 0 is process {os.getpid()}.")
    else:
        hp.load(folder, model)
        say(f"Starting from {options.model} on {mesh}. Rank 0 is process {os.getpid()}.")

    for ids in data[run["step"] :]:
        ids = hp.distribute(ids, mesh, P("dp"))
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        run["step"] += 1
        say(f"step {run['step']} loss {loss.item():.6f}")
        if run["step"] % options.save_every == 0 or run["step"] == options.steps:
            hp.save(run, options.checkpoint)
            say(f"Saved in {options.checkpoint}.")


if __name__ == "__main__":
    try:
        main()
    except hp.ShardingError as error:
        sys.exit(str(error))

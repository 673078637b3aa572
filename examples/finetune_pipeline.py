"""Fine-tune an unmodified GPT-2 on two stages, each with FSDP over two ranks, beside plain torch.

python -m examples.finetune_pipeline                              # four simulated ranks
torchrun --nproc-per-node 4 -m examples.finetune_pipeline         # four processes
"""

import copy
import sys
from pathlib import Path

import torch
import transformers

import hp
from examples.finetune_gpt2 import LENGTH, MODEL, RATE, TOLERANCE, batches, load

STEPS, MICROBATCHES = 5, 3


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    mesh = hp.Mesh((2, 2), ("pp", "dp"))
    say = lambda line: print(line, flush=True) if mesh.is_main else None
    model, tokens = load(MODEL, Path(__file__).with_name("lighthouse.txt").read_text(encoding="utf-8"), say)
    plain = copy.deepcopy(model) if mesh.is_main else None

    hp.distribute_module(model, mesh, hp.stages(model, mesh, "pp", hp.fsdp(model, "dp")))
    run = hp.pipeline(lambda ids: model(ids, labels=ids).loss / MICROBATCHES)
    optimizers = [torch.optim.SGD(each.parameters(), RATE, momentum=0.5) for each in (model, plain) if each]

    say("step    hp loss  torch loss")
    for step, microbatches in enumerate(batches(tokens, STEPS * MICROBATCHES, LENGTH).split(MICROBATCHES), 1):
        loss = run(hp.distribute(list(microbatches), mesh, hp.P("dp"))).sum().item()
        if plain:
            want = 0.0
            for ids in microbatches:
                (part := plain(ids, labels=ids).loss / MICROBATCHES).backward()
                want += part.item()
            say(f"{step:4} {loss:10.6f} {want:11.6f}")
            if not abs(loss - want) <= TOLERANCE:
                sys.exit(f"The losses differ by more than {TOLERANCE}.")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()

"""A guard against transformers' own Trainer on real ranks, where it would deal each rank a batch of its own."""

import sys
from typing import Any

from transformers import Trainer

from hp.errors import ShardingError


def refuse_stock_trainer() -> None:
    """Called from a model's forward. hp's own Trainer has a world of one process, as does the stock one when alone."""
    frame: Any = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == "transformers.trainer":
            trainer = frame.f_locals.get("self")
            if isinstance(trainer, Trainer) and trainer.args.world_size > 1:
                raise ShardingError(
                    f"{type(trainer).__name__} gives each rank its own batch, as for DDP, but this model is sharded "
                    "and takes one batch for all ranks. Use hp.hf.Trainer(model, args, ..., batch_spec=hp.P('dp')), "
                    "or mix it in: class T(hp.hf.Trainer, trl.SFTTrainer)."
                )
            return
        frame = frame.f_back

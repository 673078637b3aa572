"""What `hp.auto` chooses, beside plans written by hand: predicted for large models, and measured on real ranks."""

import copy
import functools
import resource
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import nn

import hp
from benchmarks import published
from benchmarks.harness import Call, race, say
from hp import P
from hp.transforms.explain import explained_by
from hp.transforms.explaining import Explaining

H100 = hp.Hardware.named("h100")
BETWEEN_BLOCKS = r"(embed_tokens|o_proj|down_proj)$"
VIT_PLAN = {r"(q_proj|k_proj|v_proj|fc1)\.": P("tp"), r"(o_proj|fc2)\.weight": P(None, "tp")}


def trainer(model: nn.Module) -> Callable[[dict[str, Any]], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(batch: dict[str, Any]) -> torch.Tensor:
        (loss := model(**batch).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def tokens(rows: int, length: int, device: str = "meta") -> dict[str, torch.Tensor]:
    return dict.fromkeys(["input_ids", "labels"], torch.randint(256, (rows, length), device=device))


class Hand(NamedTuple):
    """A plan as an expert would write it: the size of each axis."""

    dp: int = 1
    fsdp: int = 1
    ep: int = 1
    cp: int = 1
    tp: int = 1
    sequence_parallel: bool = False

    def __str__(self) -> str:
        axes = [f"{name} {size}" for name, size in zip(self._fields[:5], self) if size > 1]
        return " x ".join(axes) + ", sequence parallel" * self.sequence_parallel

    def applied(self, model: Any, backend: str) -> Callable[..., Any]:
        mesh = hp.Mesh(self[:5], self._fields[:5], backend=backend)
        rows = tuple(axis for axis in ("dp", "fsdp", "ep") if getattr(self, axis) > 1) or None
        is_vit = model.config.model_type == "vit"
        plan = {} if self.tp == 1 else VIT_PLAN if is_vit else hp.tp_plan(model, "tp")
        plan = {r"\.experts\.": P("ep")} if self.ep > 1 else plan
        plan = hp.fsdp(model, "fsdp", plan) if self.fsdp > 1 else plan
        outputs = {BETWEEN_BLOCKS: P(rows, "tp"), r"norm$": P(rows)} if self.sequence_parallel else {}
        hp.distribute_module(model, mesh, plan, outputs=outputs)
        spec = P(rows, hp.Interleaved("cp", groups=4)) if self.cp > 1 else P(rows)
        return hp.jit(hp.shard(mesh, (spec,), None)(trainer(model)))


def recomputing(model: Any) -> Any:
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model.bfloat16()


def mixtral() -> Any:
    with torch.device("meta"):
        return recomputing(transformers.MixtralForCausalLM(transformers.MixtralConfig(use_cache=False)))


def vit() -> Any:
    """ViT-Huge."""
    sizes: Any = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
    with torch.device("meta"):
        config = transformers.ViTConfig(patch_size=14, num_labels=1000, **sizes)
        return transformers.ViTForImageClassification(config).bfloat16()


def images(rows: int) -> dict[str, torch.Tensor]:
    pixels = torch.empty(rows, 3, 224, 224, dtype=torch.bfloat16, device="meta")
    return {"pixel_values": pixels, "labels": torch.empty(rows, dtype=torch.long, device="meta")}


# By name: what builds the model, the batch, the number of ranks, and the plans that compete.
LARGE: dict[str, tuple[Callable[[], Any], dict[str, torch.Tensor], int, list[Hand]]] = {
    "Llama 70B": (
        lambda: recomputing(published.llama("70B")),
        tokens(512, 8192),
        512,
        [Hand(fsdp=512), Hand(dp=8, fsdp=64), Hand(fsdp=256, tp=2), Hand(fsdp=64, tp=8, sequence_parallel=True)],
    ),
    "Llama 8B": (
        lambda: published.llama("8B").bfloat16(),
        tokens(64, 4096),
        64,
        [Hand(fsdp=64), Hand(dp=8, fsdp=8), Hand(dp=32, tp=2), Hand(dp=32, tp=2, sequence_parallel=True)],
    ),
    "Mixtral 8x7B": (
        mixtral,
        tokens(64, 4096),
        64,
        [Hand(fsdp=64), Hand(dp=8, ep=8), Hand(fsdp=8, ep=8), Hand(fsdp=8, tp=8)],
    ),
    "ViT-Huge": (vit, images(1024), 16, [Hand(dp=16), Hand(fsdp=16), Hand(dp=2, fsdp=8), Hand(dp=8, tp=2)]),
}


def predicted() -> None:
    """Nothing runs. The largest search comes first, so that the process's peak memory is its own."""
    for number, (name, (build, batch, ranks, hands)) in enumerate(LARGE.items()):
        model, began = build(), time.perf_counter()
        choice = hp.auto(trainer(model), batch, mesh=ranks, module=model, hardware=H100)
        held = "" if number else f" and {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
        say(f"\n{name} on {ranks} H100s. The search took {time.perf_counter() - began:.0f} s{held}.")
        say(f"  {choice.seconds:7.3f} s {choice.peak_bytes / 1e9:6.1f} GB  hp.auto: {choice.description}")
        for hand in hands:
            # A steady step, as the choice's figures are of: the optimizer's state is there already.
            report = explained_by(Explaining(is_trial=True), hand.applied(build(), "abstract"), (batch,), {})
            say(f"  {report.seconds(H100):7.3f} s {report.peak_bytes / 1e9:6.1f} GB  {hand}")


def small_llama(layers: int, width: int, heads: int) -> Any:
    sizes: Any = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=heads, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


# By name: the model's layers, width and heads, and the batch's rows and length.
SMALL = {
    "Many rows, narrow": ((2, 64, 2), (128, 32)),
    "Few tokens, wide": ((2, 768, 12), (2, 16)),
    "One long row, one head": ((2, 64, 1), (1, 4096)),
}


def measured(rounds: int) -> None:
    ranks = dist.get_world_size()
    hardware = hp.Hardware.measure(hp.Mesh((ranks,), ("x",)))
    for name, (sizes, shape) in SMALL.items():
        torch.manual_seed(0)
        plain, batch = small_llama(*sizes), tokens(*shape, "cpu")
        hands = [Hand(dp=ranks), Hand(fsdp=ranks), Hand(tp=ranks), Hand(cp=ranks)]
        steps = {str(hand): hand.applied(copy.deepcopy(plain), "auto") for hand in hands}
        step = trainer(model := copy.deepcopy(plain))
        choice = hp.auto(step, batch, mesh=ranks, module=model, hardware=hardware)
        mesh = hp.Mesh(choice.shape, choice.axis_names)
        hp.distribute_module(model, mesh, choice.plan, outputs=choice.outputs)
        steps = {"hp.auto": hp.jit(hp.shard(mesh, choice.in_specs, choice.out_specs)(step))} | steps
        calls: dict[str, Call] = {who: functools.partial(run, batch) for who, run in steps.items()}
        race(f"{name}: hp.auto chose {choice.description}", calls, rounds, trainer(plain)(batch))

"""Predicted times beside those of runs that others measured. Nothing runs, so it needs no GPU."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import hp
from hp import P

A100 = hp.Hardware.named("a100")
H100 = hp.Hardware.named("h100", memory=96e9, memory_bandwidth=2.4e12)  # the 500 W part


class Block(nn.Module):
    """Megatron's, with attention unfused. It has neither that code's dropout, nor its fusions of pointwise ops."""

    def __init__(self, width: int, heads: int, is_selective: bool) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.heads, self.is_selective = heads, is_selective

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(mask, -torch.inf).softmax(-1) @ v

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        mixed = (
            checkpoint(self.attend, *qkv, mask, use_reentrant=False) if self.is_selective else self.attend(*qkv, mask)
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, is_selective: bool) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(51200, width), nn.Embedding(2048, width)
        self.blocks = nn.ModuleList(Block(width, heads, is_selective) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 51200, bias=False)
        self.head.weight, self.is_selective = self.words.weight, is_selective

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.positions.weight
        mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        for block in self.blocks:  # whole, as Megatron recomputes it
            x = (
                block(x, mask)
                if self.is_selective
                else checkpoint(block, x, mask, use_reentrant=False, early_stop=False)
            )
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), ids.flatten())


def updating(model: nn.Module, run: Callable[..., Any], **options: Any) -> Callable[..., None]:
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step(batch: Any) -> None:
        run(batch)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def megatron(sizes: tuple[int, int, int], ranks: int, per_rank: int, rows: int, count: int, selective: bool) -> float:
    """`ranks` counts those of the pipeline, and `count` the microbatches."""
    mesh = hp.Mesh((ranks, 8), ("pp", "tp"), backend="abstract")
    with torch.device("meta"):
        model = Gpt(*sizes, selective)
    plan = {r"qkv\.|up\.|words": P("tp"), r"(out|down)\.weight": P(None, "tp")}
    each = sizes[0] // ranks // per_rank
    plan = hp.stages(
        model, mesh, "pp", plan, per_rank=per_rank, starts=[f"blocks.{k}" for k in range(each, sizes[0], each)]
    )
    outputs = {r"(words|out|down)$": P(None, "tp"), r"norm\d?$": P()} if selective else {}
    hp.distribute_module(model, mesh, plan, outputs=outputs, param_dtype=torch.float16)
    step = hp.jit(updating(model, hp.pipeline(model), fused=True))
    return hp.explain(step, [hp.Layout(mesh, (rows, 2048), P(), torch.int64)] * count).seconds(A100)


def saving_every_other_product() -> Any:
    """torchtitan's selective recomputation."""
    counts = {False: 0, True: 0}

    def policy(context: Any, op: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        is_product = op is torch.ops.aten.mm.default
        counts[context.is_recompute] += is_product
        saves = "scaled_dot_product" in str(op) or (is_product and counts[context.is_recompute] % 2)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


LLAMAS = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}


def llama(size: str) -> Any:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    sizes: Any = dict(zip(names, LLAMAS[size]))
    with torch.device("meta"):
        config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, use_cache=False, **sizes)
        return transformers.LlamaForCausalLM(config)


def torchtitan(size: str, fsdp: int, tensor: int, rows: int, compile: bool) -> float:
    mesh, model = hp.Mesh((fsdp, tensor), ("dp", "tp"), backend="abstract"), llama(size)
    selective = {"context_fn": saving_every_other_product} if size == "8B" else {}
    model.activation_checkpointing_enable({"use_reentrant": False} | selective)
    plan = hp.tp_plan(model, "tp") if tensor > 1 else {}
    outputs = {r"(embed_tokens|o_proj|down_proj)$": P("dp", "tp"), r"norm$": P("dp")} if tensor > 1 else {}
    precision: Any = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    hp.distribute_module(model, mesh, hp.fsdp(model, "dp", plan), outputs=outputs, **precision)
    step = updating(model, lambda ids: model(ids, labels=ids).loss.backward(), foreach=True)
    ids = hp.Layout(mesh, (fsdp * rows, 8192), P("dp"), torch.int64)
    return hp.explain(hp.jit(step, compile=True) if compile else step, ids).seconds(H100)


@dataclasses.dataclass
class Row:
    name: str
    predict: Callable[[], float]
    seconds: float


def _gpt(name: str, *how: Any, full: float, selective: float) -> list[Row]:
    return [
        Row(f"GPT {name}, full recomputation", functools.partial(megatron, *how, False), full),
        Row(f"GPT {name}, selective", functools.partial(megatron, *how, True), selective),
    ]


def _llama(size: str, fsdp: int, tensor: int, rows: int, compile: bool, tokens: float) -> Row:
    """`tokens` is a second's on a GPU."""
    name = f"Llama {size}, FSDP {fsdp}{f' x tensor {tensor}' * (tensor > 1)}, {'compiled' if compile else 'eager'}"
    return Row(name, functools.partial(torchtitan, size, fsdp, tensor, rows, compile), rows * 8192 / tensor / tokens)


ROWS = [
    # Korthikanti and others, arXiv 2205.05198, table 5. Selective recomputation comes with sequence parallelism.
    *_gpt("22B", (48, 6144, 64), 1, 1, 4, 1, full=1.42, selective=1.10),
    *_gpt("175B", (96, 12288, 96), 8, 3, 1, 64, full=18.13, selective=13.75),
    *_gpt("530B", (105, 20480, 128), 35, 3, 1, 280, full=49.05, selective=37.83),
    *_gpt("1T", (128, 25600, 160), 64, 1, 1, 512, full=94.42, selective=71.49),
    # torchtitan's benchmarks of December 2024, and for the 70B of June 2025.
    _llama("8B", 8, 1, 2, False, 5762),
    _llama("8B", 8, 1, 2, True, 6667),
    _llama("8B", 128, 1, 2, False, 5605),
    _llama("8B", 128, 1, 2, True, 6514),
    _llama("70B", 32, 8, 16, True, 597.3),
]


def run() -> None:
    print(f"\n{'Published runs':44} measured  predicted   error")
    errors = []
    for row in ROWS:
        errors.append((seconds := row.predict()) / row.seconds - 1)
        print(f"  {row.name:42} {row.seconds:6.2f} s {seconds:8.2f} s {errors[-1]:+7.1%}", flush=True)
    print(f"  mean error {statistics.mean(map(abs, errors)):.1%}, worst {max(map(abs, errors)):.1%}")

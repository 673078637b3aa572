"""A small Llama in plain torch, and a few steps of training it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hp
from hp import P
from tests.gpu.device import DEVICE
from tests.gpu.oracle import STAGES, assert_close, randn

WORDS, WIDTH, HEADS, LENGTH = 96, 128, 4, 24
MEGATRON = {r"\.(q|k|v|gate|up)\.|embed|head": P("y"), r"\.(out|down)\.": P(None, "y")}


def _rotated(x):
    angles = torch.outer(torch.arange(x.shape[2], device=x.device), torch.linspace(1, 0.01, 16, device=x.device))
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(7)
        )
        self.first, self.second, self.dropout = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        normed = self.first(x)
        q, k, v = (layer(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.dropout(self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Llama(nn.Module):
    def __init__(self, layers=1, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(layers)))

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


def shard(model, mesh):
    """FSDP along "x", and tensor parallelism along "y"."""
    return hp.distribute_module(model, mesh, hp.fsdp(model, "x", MEGATRON if "y" in mesh.axis_names else None))


def batches(steps):
    return torch.randint(WORDS, (steps, 5, LENGTH + 1)).to(DEVICE)


def train(model, forward, batches, place, dtype=None):
    """The losses, the gradients' norms and the final weights."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), []
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            loss = forward(place(batch))
        loss.backward()
        seen += loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return seen, model.state_dict()


def assert_trains(mesh, stage, steps=3, dtype=None, **options):
    """As the plain model does. Returns what ran the forward."""
    torch.manual_seed(0)
    plain, data = Llama(**options).to(DEVICE), batches(steps)
    model = shard(copy.deepcopy(plain), mesh)
    forward = STAGES[stage](model)
    with hp.record() as log:
        got = train(model, forward, data, lambda x: hp.distribute(x, mesh, P("x")), dtype)
    assert_close(got, train(plain, plain, data, lambda x: x, dtype), 4e-2 if dtype else None)
    assert not log.fallbacks
    return forward


def assert_pipelines(mesh, schedule="1f1b"):
    """With stages along "x", and tensor parallelism along "y"."""
    torch.manual_seed(0)
    plain, data = Llama(layers=2).to(DEVICE), batches(3)
    model = copy.deepcopy(plain)
    hp.distribute_module(model, mesh, hp.stages(model, mesh, "x", MEGATRON))
    got = hp.pipeline(model, schedule=schedule)(data), model(data[0])
    want = torch.stack([plain(batch) for batch in data]), plain(data[0])
    got[1].backward(), (want[0].sum() + want[1]).backward()
    assert_close([got, [x.grad for x in model.parameters()]], [want, [x.grad for x in plain.parameters()]])
    x = hp.distribute(randn(2, HEADS, LENGTH, 32), mesh, P(on={"x": 0}))
    if mesh.count(["x"]) == 1:  # then the home is the whole mesh, and the fused kernel draws as without one
        assert not hp.layout_of(x).home
        return
    torch.manual_seed(1)
    got = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), torch.rand(2, device=DEVICE)
    torch.manual_seed(1)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(got, (F.scaled_dot_product_attention(*[hp.gather(x)] * 3, dropout_p=0.5), torch.rand_like(got[1])))

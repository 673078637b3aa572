"""Steps for `auto`, and putting a choice to use."""

import torch
import torch.nn.functional as F
from torch import nn

import hp

H100 = hp.Hardware.named("h100")
# So slow at arithmetic, and so quick to send, that even a tiny model is worth splitting.
SLOW = hp.Hardware.named("h100", flops=1e6, memory_bandwidth=1e7)


class Layer(nn.Module):
    """A transformer's, with a fused QKV and names that mean nothing."""

    def __init__(self, width, heads):
        super().__init__()
        self.a, self.b, self.c = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.d, self.e, self.f = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.heads = heads

    def forward(self, x):
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.b(self.a(x)).chunk(3, -1))
        x = x + self.c(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.f(F.gelu(self.e(self.d(x))))


def transformer(layers, width, heads, device="meta"):
    with torch.device(device):
        model = nn.Sequential(*(Layer(width, heads) for _ in range(layers)))
    return model.bfloat16() if device == "meta" else model.double()


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def training(model, loss=lambda model, x: model(x).square().mean(), kind=torch.optim.SGD):
    optimizer = kind(model.parameters(), 0.1)

    def step(batch):
        optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        optimizer.step()
        return value.detach()

    return step


def applied(choice, step, model=None, backend="auto"):
    mesh = hp.Mesh(choice.shape, choice.axis_names, backend=backend)
    if model is not None:
        hp.distribute_module(model, mesh, choice.plan, outputs=choice.outputs)
    return hp.shard(mesh, choice.in_specs, choice.out_specs)(step)


def specs(choice, model):
    return hp.specs_by_name(dict(model.named_parameters()), choice.plan)

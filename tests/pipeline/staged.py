"""Small models, and a pipeline's comparison with the plain loop."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hp
from tests.helpers import assert_equal
from tests.hf import families

SCHEDULES = ["gpipe", "1f1b", "zero_bubble"]


class Block(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def stack(depth=4, width=6):
    return nn.Sequential(*(Block(width) for _ in range(depth)))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))


class Skips(Blocks):
    """As in a U-Net."""

    def forward(self, x):
        a, b, c, d = self.blocks
        first = a(x)
        second = b(first)
        return d(c(second) * second + first) - first


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 6), stack(2), nn.Linear(6, 6)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Borrowing(Blocks):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x @ self.blocks[0].up.weight.T


class PartlyTrained(Blocks):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False), self.blocks[2].up.requires_grad_(False)
        self.blocks[1].unused = nn.Linear(2, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Checkpointed(Blocks):
    reentrant = False

    def forward(self, x):
        x = self.blocks[0](x)
        x = checkpoint(lambda x: self.blocks[2](self.blocks[1](x)), x, use_reentrant=self.reentrant)
        return checkpoint(self.blocks[3], x, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


class OutOfOrder(Blocks):
    def forward(self, x):
        for k in (2, 0, 3, 1, 0):
            x = self.blocks[k](x)
        return x


class InPlace(Blocks):
    def forward(self, x):
        for block in self.blocks:
            x = block(x).relu_()
            x = x * 2
            x[:, 0] += 1
        return x


def with_batch_norm():
    layer = lambda: nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU(inplace=True))
    return nn.Sequential(*(layer() for _ in range(4)))


def rows(sizes=(4, 4, 4, 4, 3), width=6):
    return [torch.randn(size, width, dtype=torch.float64) for size in sizes]


def batch_for(family):
    if "Image" in family:
        return {"pixel_values": torch.randn(3, 3, 8, 8), "labels": torch.randint(2, (3,))}
    batch = families.prompts()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def squares(model, x):
    return model(x).square().mean()


def plain_loop(model, loss, micros):
    losses = []
    for micro in micros:
        losses.append(loss(model, micro))
        losses[-1].backward()
    return torch.stack(losses).detach()


def staged(plain, mesh, plan=None, **options):
    model = copy.deepcopy(plain)
    return hp.distribute_module(model, mesh, hp.stages(model, mesh, "pp", plan and plan(model), **options))


def four():
    return hp.Mesh((4,), ("pp",))


def with_fsdp(plain, **options):
    """The model on two stages of two ranks, and what lays out a batch for it."""
    mesh = hp.Mesh((2, 2), ("pp", "dp"))
    model = staged(plain, mesh, lambda model: hp.fsdp(model, "dp"), **options)
    return model, lambda batch: hp.distribute(batch, mesh, hp.P("dp"))


def assert_same_state(model, plain, **tolerances):
    for (name, got), want in zip(model.state_dict(keep_vars=True).items(), plain.state_dict(keep_vars=True).values()):
        assert_equal(got, want, **tolerances)
        assert (got.grad is None) == (want.grad is None), name
        if got.grad is not None:
            assert hp.layout_of(got.grad) == hp.layout_of(got), name
            assert_equal(got.grad, want.grad, **tolerances)


def assert_as_the_loop(model, plain, micros, loss=squares, schedule="1f1b", place=lambda x: x, **tolerances):
    """Twice, so that the second is a replay, and adds to the first one's gradients."""
    run = hp.pipeline(lambda micro: loss(model, micro), schedule=schedule)
    for _ in range(2):
        torch.testing.assert_close(run(list(map(place, micros))), plain_loop(plain, loss, micros), **tolerances)
        assert_same_state(model, plain, **tolerances)

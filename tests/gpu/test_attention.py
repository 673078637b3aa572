"""Each fused attention kernel. On the CPU its one kernel takes the place of all three."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import hp
from hp import P
from tests.gpu import llama
from tests.gpu.device import DEVICE, KIND
from tests.gpu.oracle import STAGES, assert_close, assert_matches, randn, simulated

KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
SPLITS = {"batch and head": P("x", "y"), "empty shards": P(("x", "y")), "position": P(None, "x", "y")}
INTERLEAVED = P(None, "x", hp.Interleaved("y", groups=2))
attend = F.scaled_dot_product_attention


@pytest.fixture(params=KERNELS if DEVICE == "cuda" else ["flash"])
def kernel(request):
    if DEVICE == "cuda" and torch.cuda.get_device_properties(0).major < 8:
        pytest.skip("the fused kernels take bfloat16 only from Ampere on")
    with sdpa_kernel(KERNELS[request.param]):
        yield request.param


def operands(key_heads=4, grad=True):
    return [randn(3, heads, 44, 32, dtype=torch.bfloat16, requires_grad=grad) for heads in (4, key_heads, key_heads)]


@pytest.mark.parametrize("stage", ["eager", "jit"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("split", SPLITS)
def test_values_and_gradients(kernel, split, causal, stage):
    fn = lambda q, k, v: attend(q, k, v, is_causal=causal)
    log = assert_matches(fn, operands(), simulated(2, 2), [SPLITS[split]] * 3, stage)
    assert split == "position" or not {c.kind for c in log.collectives} - {"all_reduce"}


@pytest.mark.parametrize("stage", ["eager", "jit"])
@pytest.mark.parametrize("split", SPLITS)
def test_inference(kernel, split, stage):
    with torch.no_grad():
        assert_matches(attend, operands(grad=False), simulated(2, 2), [SPLITS[split]] * 3, stage)


@pytest.mark.parametrize("split", SPLITS)
def test_a_mask_or_grouped_heads(kernel, split):
    """Flash attention takes no mask on a GPU, and the efficient kernel no grouped heads."""
    mesh, spec = simulated(2, 2), SPLITS[split]
    if kernel != "flash" or DEVICE == "cpu":
        mask = randn(3, 1, 44, 44) > -1
        assert_matches(attend, [*operands(), mask], mesh, [spec, spec, spec, P()])
    if kernel != "efficient":
        assert_matches(lambda *qkv: attend(*qkv, enable_gqa=True), operands(2), mesh, [spec] * 3)


@pytest.mark.parametrize("stage", STAGES)
def test_dropout_differs_by_shard_and_by_call_and_backward_has_the_same_mask(kernel, stage):
    """With equal scores and one-hot values, the result is the mask itself."""
    mesh = simulated(2, 2)
    q = hp.distribute(torch.zeros(2, 4, 32, 32, device=DEVICE, dtype=torch.bfloat16), mesh, P("x", "y"))
    v = (q + torch.eye(32, device=DEVICE, dtype=q.dtype)).requires_grad_()
    fn, masks = STAGES[stage](lambda q, v: attend(q, q, v, dropout_p=0.5) * 16), []
    with sdpa_kernel(KERNELS[kernel] if DEVICE == "cuda" else SDPBackend.MATH):  # the CPU's has no dropout
        for _ in range(5):
            (grad,) = torch.autograd.grad((mask := fn(q, v)).sum(), v)
            assert_close(grad[..., 0], hp.gather(mask.detach()).sum(2))
            masks.append(hp.gather(mask.detach()).float())
    by_head = torch.stack(masks).flatten(0, 2).flatten(1).round()
    assert len(by_head.unique(dim=0)) == len(by_head) and abs(by_head.mean().item() - 0.5) < 0.02


def test_causal_attention_on_an_interleaved_sequence(kernel):
    fn, mesh = lambda q, k, v, mask=None: attend(q, k, v, mask, is_causal=True), simulated(1, 2)
    assert_matches(fn, operands(), mesh, [INTERLEAVED] * 3, "jit")
    assert_matches(fn, operands(grad=False), mesh, [INTERLEAVED] * 3)
    if kernel != "flash" or DEVICE == "cpu":
        mask = torch.arange(44, device=DEVICE) >= torch.tensor([0, 13, 35], device=DEVICE).view(3, 1, 1, 1)
        assert_matches(fn, [*operands(), mask], mesh, [*[INTERLEAVED] * 3, P()])


def test_causal_attention_takes_linear_memory(kernel):
    def step(x):
        mask = None if kernel == "flash" else torch.ones(1, x.shape[2], dtype=torch.bool, device=DEVICE)
        torch.autograd.grad(attend(x.requires_grad_(), x, x, mask, is_causal=True).sum(), x)

    mesh = simulated(1, 2)
    short, long = (hp.explain(step, hp.Layout(mesh, (1, 2, n << 16, 64), INTERLEAVED, torch.bfloat16)) for n in (1, 2))
    assert long.peak_bytes < 2.01 * short.peak_bytes


@pytest.mark.skipif(DEVICE == "cpu", reason="the CPU's kernel has no dropout")
@pytest.mark.parametrize("stage", ["eager", "jit"])
def test_each_tile_of_causal_attention_drops_its_own_weights_and_backward_drops_the_same(kernel, stage):
    q = hp.distribute(torch.zeros(2, 4, 32, 32, device=DEVICE, dtype=torch.bfloat16), simulated(1, 2), INTERLEAVED)
    v = (q + torch.eye(32, device=DEVICE, dtype=q.dtype)).requires_grad_()
    weights = STAGES[stage](lambda q, v: attend(q, q, v, dropout_p=0.5, is_causal=True))(q, v)
    (grad,) = torch.autograd.grad(weights.sum(), v)
    weights = hp.gather(weights.detach())
    assert_close(grad[..., 0], weights.sum(2))
    kept = weights > 0
    assert_close(weights, kept.tril() * 2 / torch.arange(1, 33, device=DEVICE, dtype=q.dtype)[:, None])
    squares = torch.stack([kept[..., at : at + 8, at : at + 8] for at in range(0, 32, 8)])
    assert len(squares.flatten(1).int().unique(dim=0)) == 4


def test_explain_foresees_a_step_of_llama(kernel):
    def step(ids):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(ids)
        torch.autograd.grad(loss, list(model.parameters()))

    mesh = simulated(2, 2)
    model, ids = llama.shard(llama.Llama().to(DEVICE), mesh), hp.distribute(llama.batches(1)[0], mesh, P("x"))
    report = hp.explain(step, ids)
    with hp.record() as log:
        step(ids)
    assert report.collectives == log.collectives and not report.fallbacks


@pytest.mark.parametrize("stage", ["jit", "compiled"])
def test_llama_trains(kernel, stage):
    if stage == "compiled" and KIND != "fake" and (KIND, kernel) != ("cuda", "flash"):
        pytest.skip("the real Inductor takes a minute for each, and test_graphs.py gives it Llama too")
    forward = llama.assert_trains(simulated(2, 2), stage, steps=5, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        code = str(forward.program(hp.distribute(llama.batches(1)[0], simulated(2, 2), P("x"))))
    assert f"_scaled_dot_product_{kernel}_attention" in code

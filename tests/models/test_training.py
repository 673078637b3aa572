import copy

import pytest
import torch
import transformers as hf
from torch import nn

import hp
from hp import P, ShardingError
from tests.helpers import assert_equal, kinds, line, put, traffic

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def mesh():
    return hp.Mesh((2, 2), ("dp", "tp"))


def llama(**options):
    torch.manual_seed(0)
    sizes = dict(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=53, tie_word_embeddings=True, **sizes | options))


def both(model):
    return hp.fsdp(model, "dp", hp.tp_plan(model, "tp"))


def tokens(rows=4):
    return torch.randint(53, (rows, 6), generator=torch.Generator().manual_seed(1))


def grads(model):
    return {name: p.grad for name, p in model.named_parameters()}


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer, self.a, self.b = (
            base,
            nn.Linear(base.in_features, 2, False),
            nn.Linear(2, base.out_features, False),
        )

    def forward(self, x):
        return self.base_layer(x) + self.b(self.a(x))


def with_lora(model):
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj, layer.mlp.down_proj = Lora(layer.self_attn.q_proj), Lora(layer.mlp.down_proj)


@pytest.mark.parametrize("how", ["plain", "jit", "checkpointed", "lora", "bf16"])
def test_three_lines_give_the_same_losses(backend, how):
    def train(sharded):
        model, ids = llama(), tokens(5)
        {"checkpointed": model.gradient_checkpointing_enable, "lora": lambda: with_lora(model)}.get(how, int)()
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
        if sharded:
            hp.distribute_module(model, mesh(), both(model))
            ids = hp.distribute(ids, mesh(), P("dp"))
        forward = hp.jit(model) if sharded and how == "jit" else model
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=how == "bf16"):
                losses.append(forward(input_ids=ids, labels=ids).loss)
            losses[-1].backward()
            assert all(hp.layout_of(p.grad) == hp.layout_of(p) for p in model.parameters() if p.requires_grad)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return losses

    assert_equal(train(True), train(False), **{"rtol": 1e-2, "atol": 0} if how == "bf16" else CLOSE)


@pytest.mark.parametrize("plan", ["dp", "fsdp"])
def test_no_gradient_is_sent_until_the_last_micro_batch(plan):
    plain = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    model = hp.distribute_module(copy.deepcopy(plain), line(), hp.fsdp(plain, "x") if plan == "fsdp" else {})
    batches = torch.randn(3, 8, 4)
    for forward in (model, hp.jit(model), hp.shard(line(), None, None)(model)):
        model.zero_grad(), plain.zero_grad(set_to_none=False)
        for i, x in enumerate(batches):
            plain(x).sum().backward()
            with hp.no_sync() if i < 2 else torch.enable_grad():
                _, log = traffic(forward(put(x, "x")).sum().backward)
            assert bool(set(kinds(log)) - {"all_gather"}) == (i == 2)
        assert_equal(grads(model), grads(plain), **CLOSE)
        assert hp.layout_of(grads(model)) == hp.layout_of(dict(model.named_parameters()))


def test_outputs_are_enough_for_sequence_parallelism():
    plain, model, ids = llama(num_key_value_heads=4), llama(num_key_value_heads=4), tokens()
    outputs = {r"norm$": P(), r"(embed_tokens|o_proj|down_proj)$": P(None, "x")}
    hp.distribute_module(model, line(), hp.tp_plan(model, "x"), outputs=outputs)
    plain(input_ids=ids, labels=ids).loss.backward()
    _, log = traffic(lambda: model(input_ids=ids, labels=ids).loss.backward())
    assert_equal(grads(model), grads(plain), **CLOSE)
    large = [c.kind for c in log.collectives if c.nbytes > 1000]
    assert sorted(large) == ["all_gather"] * 10 + ["reduce_scatter"] * 10


def test_a_meta_model_is_initialised_shard_by_shard(backend):
    def build():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Embedding(7, 4, padding_idx=0))

    init = lambda layer: getattr(layer, "reset_parameters", int)()
    with torch.device("meta"):
        model, forgotten, waiting = build(), build(), build()
    want = build()
    torch.manual_seed(1), want.apply(init)
    torch.manual_seed(1), hp.distribute_module(model, line(), hp.fsdp(model, "x"), init=init)
    assert_equal(dict(model.state_dict()), dict(want.state_dict()))
    with pytest.raises(ShardingError, match="init left 2.weight unfilled"):
        hp.distribute_module(
            forgotten, line(), {}, init=lambda m: m.weight[0].zero_() if m is forgotten[2] else init(m)
        )
    with pytest.raises(ShardingError, match="0.weight.*unfilled"):
        hp.distribute_module(waiting, line(), {})(torch.ones(2, 4))


def test_a_meta_hugging_face_model_gets_its_computed_buffers():
    with torch.device("meta"):
        model = llama()
    hp.distribute_module(model, mesh(), both(model))
    assert_equal(dict(model.named_buffers()), dict(llama().named_buffers()))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 20, "top_p": 0.9}])
def test_generate_equals_plain_torch(backend, options):
    def generate(model):
        torch.manual_seed(2)
        return model.eval().generate(tokens(2), max_new_tokens=5, pad_token_id=0, **options)

    model = llama()
    assert_equal(generate(hp.distribute_module(model, mesh(), hp.tp_plan(model, "tp"))), generate(llama()))


def test_state_dicts_copies_and_casts(backend):
    plain, model = nn.Linear(4, 6), hp.distribute_module(nn.Linear(4, 6), line(), {"weight": P("x")})
    model.load_state_dict(plain.state_dict())
    twin = copy.deepcopy(model).to(torch.float64)
    model.weight.data.zero_()
    assert isinstance(twin.weight, nn.Parameter) and hp.layout_of(twin.weight) == hp.Layout(
        line(), (6, 4), P("x"), torch.float64
    )
    assert_equal(dict(twin.state_dict()), dict(plain.double().state_dict()))
    plain.load_state_dict(model.state_dict())
    assert not plain.weight.any()


def test_a_bad_plan_changes_nothing():
    model = nn.Linear(4, 6)
    for plan, message in [({"bias": P(None, "x")}, r"module\['bias'\]"), ({"nothing": P()}, "matches none")]:
        with pytest.raises(ShardingError, match=message):
            hp.distribute_module(model, line(), plan)
    assert type(model.weight) is nn.Parameter
    with pytest.raises(ShardingError, match="no tensor-parallel plan"):
        hp.tp_plan(model, "x")
    model._tp_plan = {"weight": "diagonal"}
    with pytest.raises(ShardingError, match="doesn't know.*diagonal"):
        hp.tp_plan(model, "x")


@pytest.mark.parametrize(
    "spec", [P("dp", "tp"), P(("dp", "tp")), P("tp", partial="dp"), P(None, hp.Interleaved("tp", 3))]
)
def test_dtensor_round_trips(gloo, spec):
    plain = torch.randn(5, 6, requires_grad=True)
    x = hp.distribute(plain, mesh(), spec)
    theirs = hp.to_dtensor(x)
    back = hp.from_dtensor(2 * theirs)
    assert_equal((theirs.full_tensor(), back), (plain, 2 * plain))
    assert_equal(torch.autograd.grad(back.sin().sum(), plain)[0], 2 * (2 * plain).cos())
    if not isinstance(spec[1], hp.Interleaved):
        again = hp.from_dtensor(theirs)
        assert (
            hp.layout_of(again) == hp.layout_of(x)
            and hp.local_shards(again)[0].data_ptr() == hp.local_shards(x)[0].data_ptr()
        )

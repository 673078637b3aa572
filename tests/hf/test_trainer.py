"""`hp.hf.Trainer` against transformers' Trainer in one process, with the global batch."""

import contextlib
import copy
import multiprocessing
import os
import random
import tempfile
from unittest import mock

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
import trl

import hp
from hp import P, ShardingError
from hp.transforms.pipeline.running import Running
from tests.helpers import assert_equal, mostly_long
from tests.hf.families import WORDS, build, mesh, sharded, tensor_parallel

LLAMA = "LlamaForCausalLM"
ROWS = P("dp")
TIMES = ("runtime", "per_second", "preparation_time")
CLOSE = dict(rtol=2e-4, atol=2e-5)


def tokenizer(**options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(WORDS)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = dict(pad_token="w0", bos_token="w1", eos_token="w2", mask_token="w3")
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)


def sentences(count):
    draws = random.Random(count)
    return [[draws.randrange(4, WORDS) for _ in range(draws.randrange(2, 9))] for _ in range(count)]


def examples(count):
    return [{"input_ids": ids} for ids in sentences(count)]


def padding(**options):
    return hf.DataCollatorForLanguageModeling(tokenizer(**options), mlm=False)


def arguments(folder, rows, kind=hf.TrainingArguments, **options):
    usual = dict(num_train_epochs=2, learning_rate=0.1, optim="sgd", max_grad_norm=0.7, logging_steps=1, use_cpu=True)
    usual |= dict(save_strategy="no", disable_tqdm=True, bf16=False)
    return kind(folder, per_device_train_batch_size=rows, per_device_eval_batch_size=rows, **usual | options)


@contextlib.contextmanager
def alone():
    """As if this process were not a rank of a job."""
    launch = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    with (
        mock.patch.dict(os.environ, {k: v for k, v in os.environ.items() if k not in launch}, clear=True),
        mock.patch("torch.distributed.is_initialized", return_value=False),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield folder


@contextlib.contextmanager
def as_the_main_process():
    """A rank under torchrun is one, but these tests' ranks are children of pytest."""
    process = multiprocessing.current_process()
    with mock.patch.dict(process._config, daemon=False), mock.patch.object(process, "_name", "MainProcess"):
        yield


def outcome(trainer, **options):
    trainer.train(**options)
    logs = [{k: v for k, v in log.items() if not k.endswith(TIMES)} for log in trainer.state.log_history]
    logs = [{key: torch.tensor(float(value)) for key, value in log.items()} for log in logs]
    return {"logs": logs, "weights": dict(trainer.model.state_dict())}


def accuracy(prediction):
    guesses, labels = prediction.predictions.argmax(-1), prediction.label_ids
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels), "width": labels.shape[1]}


def compare(plain, folder, options=None, place=sharded, spec=ROWS, close=CLOSE, **parts):
    """Two rows for each of two parts, against four."""
    model, rows = place(copy.deepcopy(plain)), 4 if spec is None else 2
    parts = dict(train_dataset=examples(13), data_collator=padding()) | parts
    ours = hp.hf.Trainer(model, arguments(folder, rows, **options or {}), batch_spec=spec, **copy.deepcopy(parts))
    got = outcome(ours)
    with alone() as other:
        want = outcome(hf.Trainer(plain, arguments(other, 4, **options or {}), **parts))
    assert_equal(got, want, **close)
    return ours


def test_training_and_metrics_are_those_of_one_process(backend, tmp_path):
    """Batches are padded, accumulated and clipped, and the last has one row."""
    options = dict(gradient_accumulation_steps=3, eval_strategy="epoch", include_num_input_tokens_seen="non_padding")
    parts = dict(eval_dataset=examples(7), compute_metrics=accuracy, data_collator=padding(padding_side="left"))
    trainer = compare(build(LLAMA, attention_dropout=0.1), tmp_path, options, **parts)
    assert trainer.predict(examples(5)).predictions.shape[0] == 5
    assert trainer.is_world_process_zero() == trainer.args.should_save == mesh().is_main


@pytest.mark.parametrize(
    "place, spec",
    [
        (lambda model: hp.distribute_module(model, mesh(), {}), P("dp")),
        (lambda model: hp.distribute_module(model, mesh(), tensor_parallel(model)), None),
        (lambda model: hp.distribute_module(model, mesh(), {}), P("dp", "tp")),
        (sharded, {"input_ids": P("dp"), "labels": P("dp")}),
    ],
    ids=["data", "tensor", "sequence", "by_key"],
)
def test_each_kind_of_parallelism(place, spec, tmp_path):
    options = dict(gradient_accumulation_steps=2, num_train_epochs=1, train_sampling_strategy="group_by_length")
    compare(build(LLAMA), tmp_path, options, place, spec)


def with_stages(model):
    grid = hp.Mesh((2, 2), ("pp", "dp"))
    return hp.distribute_module(model, grid, hp.stages(model, grid, "pp", hp.fsdp(model, "dp")))


def test_a_staged_model(backend, tmp_path):
    options = dict(gradient_accumulation_steps=2, num_train_epochs=1, eval_strategy="epoch", save_strategy="epoch")
    parts = dict(eval_dataset=examples(5), compute_metrics=accuracy)
    compare(build("GPT2LMHeadModel"), tmp_path, options, with_stages, **parts)


def test_a_staged_model_that_is_jitted_accumulates_in_a_pipeline(backend, tmp_path):
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False, pad_to_multiple_of=8)
    options = dict(gradient_accumulation_steps=2, label_smoothing_factor=0.1)
    train = lambda plain: compare(
        plain,
        tmp_path,
        options,
        lambda model: hp.jit(with_stages(model)),
        train_dataset=examples(12),
        data_collator=collator,
    )
    with mock.patch.object(Running, "run", autospec=True, side_effect=Running.run) as run:
        train(build(LLAMA))
    assert [len(call.args[0].given) for call in run.mock_calls] == [2, 1, 2, 1]
    if backend == "simulated":
        with pytest.warns(UserWarning, match='as a plain loop.*rng="sharded"'):
            train(build(LLAMA, attention_dropout=0.1))


def test_a_jitted_model_is_replayed(tmp_path):
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False, pad_to_multiple_of=8)
    trainer = compare(
        build(LLAMA),
        tmp_path,
        {},
        lambda model: hp.jit(sharded(model)),
        data_collator=collator,
        train_dataset=examples(8),
    )
    assert trainer._jitted._kept == 1


def test_bf16_runs_under_autocast(tmp_path):
    options, in_bf16 = dict(bf16=True, num_train_epochs=1), dict(rtol=0.03, atol=0.003)
    plain, seen = build(LLAMA, initializer_range=0.02), set()
    plain.lm_head.register_forward_hook(lambda _, args, out: seen.add((out.dtype, type(out))))
    trainer = compare(plain, tmp_path, options, close=in_bf16)
    assert seen == {(torch.bfloat16, torch.Tensor), (torch.bfloat16, hp.ShardedTensor)}
    assert trainer.model.dtype == torch.float32


def test_accumulation_reduces_replicated_gradients_once(tmp_path):
    def all_reduces(steps):
        model, args = (
            hp.distribute_module(build(LLAMA), mesh(), {}),
            arguments(tmp_path, 2, max_steps=1, gradient_accumulation_steps=steps),
        )
        with hp.record() as log:
            hp.hf.Trainer(model, args, padding(), examples(13), batch_spec=P("dp")).train()
        return sum(c.nbytes for c in log.collectives)

    assert all_reduces(1) < all_reduces(3) < 1.05 * all_reduces(1)


class Counting(torch.utils.data.Dataset):
    def __init__(self, rows, noise=0):
        self.rows, self.noise, self.read = rows, noise, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        ids = torch.tensor(self.rows[index])
        return {"input_ids": (ids + torch.randint(self.noise, ids.shape)) % WORDS if self.noise else ids}


def test_a_rank_reads_and_collates_only_its_own_rows(gloo, tmp_path):
    data, collate = Counting(sentences(29)), mock.Mock(side_effect=padding(), seed=None, data_collator=None)
    args = arguments(tmp_path, 8, train_sampling_strategy="sequential")
    loader = hp.hf.Trainer(sharded(build(LLAMA)), args, collate, data, batch_spec=P("dp")).get_train_dataloader()
    got, whole = list(loader), examples(29)
    assert data.read == [[*range(8), *range(16, 23)], [*range(8, 16), *range(23, 29)]][mesh().part("dp")[0]]
    assert max(len(call.args[0]) for call in collate.call_args_list) <= 8 + 2
    assert_equal([dict(batch) for batch in got], [dict(padding()(whole[:16])), dict(padding()(whole[16:]))])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_draws_gives_the_same_on_real_and_simulated_ranks(gloo, workers, tmp_path):
    def epochs(mesh):
        model = hp.distribute_module(torch.nn.Linear(1, 1), mesh, {})
        args = arguments(tmp_path, 2, train_sampling_strategy="sequential", remove_unused_columns=False)
        args.dataloader_num_workers, args.dataloader_multiprocessing_context = workers, "fork" if workers else None
        trainer = hp.hf.Trainer(model, args, padding(), Counting([[9] * 8] * 4, noise=40), batch_spec=P("dp"))
        loader = trainer.get_train_dataloader()
        with as_the_main_process():
            return torch.cat([hp.gather(batch["input_ids"]) for _ in range(2) for batch in loader])

    real = epochs(mesh())
    assert len(real.unique(dim=0)) == 8
    assert_equal(real, epochs(hp.Mesh((2, 2), ("dp", "tp"), backend="simulated")))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples(9))


def by_position(rows):
    batch = padding()(rows)
    batch["labels"] = batch["labels"].where(torch.arange(len(rows))[:, None] != 0, -100)
    batch["labels"][0, 1] = 5
    return batch


def from_text(rows):
    """The longest text is not the one with the most tokens."""
    return padding()([tokenizer()(row["text"], return_token_type_ids=False) for row in rows])


@pytest.mark.parametrize("case", ["masks", "seeded", "packs", "by_position", "text", "stream"])
def test_collators_and_streams_that_need_the_whole_batch(gloo, case, tmp_path):
    texts = [{"text": " ".join(f"w{k}" for k in ids) + " " * (40 - 5 * len(ids))} for ids in sentences(9)]
    family, parts = {
        "masks": (
            "BertForMaskedLM",
            dict(data_collator=hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.6)),
        ),
        "seeded": (
            "BertForMaskedLM",
            dict(data_collator=hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.6, seed=1)),
        ),
        "packs": (LLAMA, dict(data_collator=hf.DataCollatorWithFlattening())),
        "by_position": (LLAMA, dict(data_collator=by_position)),
        "text": (LLAMA, dict(data_collator=from_text, train_dataset=texts)),
        "stream": (LLAMA, dict(train_dataset=Stream())),
    }[case]
    options = dict(max_steps=3, remove_unused_columns=False)
    with as_the_main_process():
        compare(
            build(family, num_hidden_layers=1),
            tmp_path,
            options,
            lambda m: hp.distribute_module(m, mesh(), {}),
            **parts,
        )


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], lora_dropout=0.2)
    )


@pytest.mark.parametrize("adapted", mostly_long([False, True], False), ids=["experts", "lora"])
def test_a_run_resumes_on_another_mesh(backend, adapted, tmp_path):
    base, adapt = build("MixtralForCausalLM", num_hidden_layers=1), with_lora if adapted else lambda model: model
    options = dict(optim="adamw_torch", learning_rate=1e-3, adam_epsilon=1e-4, save_strategy="steps", save_steps=2)
    parts = dict(data_collator=padding(), train_dataset=examples(11))

    def trainer(place, rows, spec):
        model = adapt(place(copy.deepcopy(base)))
        return hp.hf.Trainer(model, arguments(tmp_path, rows, **options), batch_spec=spec, **parts)

    first = outcome(trainer(sharded, 2, P("dp")))
    other_mesh = lambda model: hp.distribute_module(model, hp.Mesh((4,), ("x",)), hp.fsdp(model, "x"))
    with mock.patch("transformers.trainer_utils.logger") as logger:
        second = outcome(trainer(other_mesh, 1, P("x")), resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert not logger.warning_once.called
    with alone() as other:
        want = outcome(hf.Trainer(adapt(copy.deepcopy(base)), arguments(other, 4, **options), **parts))
        opened = (
            peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-6")
            if adapted
            else type(base).from_pretrained(tmp_path / "checkpoint-6")
        )
    assert_equal(first, want, **CLOSE)
    assert_equal([second["weights"], second["logs"][:-1]], [want["weights"], want["logs"][:-1]], **CLOSE)
    assert_equal(dict(opened.state_dict()), want["weights"], **CLOSE)
    assert type(torch.load(tmp_path / "checkpoint-6/training_args.bin", weights_only=False)) is hf.TrainingArguments


def test_a_jitted_adapter_smooths_shifted_labels_and_a_streams_last_batch_counts_for_its_rows(tmp_path):
    options = dict(label_smoothing_factor=0.1, max_steps=1, eval_strategy="steps")
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm=False, pad_to_multiple_of=8)
    plain = peft.get_peft_model(build(LLAMA, num_hidden_layers=1), peft.LoraConfig(task_type="CAUSAL_LM"))
    place = lambda model: hp.jit(hp.distribute_module(model, mesh(), {}))
    compare(plain, tmp_path, options, place, data_collator=collator, eval_dataset=Stream())


def test_a_run_of_the_stock_trainer_resumes_and_the_best_model_is_kept(tmp_path):
    options = dict(
        optim="adamw_torch", learning_rate=0.03, adam_epsilon=1e-3, save_strategy="epoch", eval_strategy="epoch"
    )
    options |= dict(
        load_best_model_at_end=True, greater_is_better=True, metric_for_best_model="loss", num_train_epochs=3
    )
    plain, parts = build(LLAMA), dict(data_collator=padding(), train_dataset=examples(8), eval_dataset=examples(8))
    want = outcome(hf.Trainer(copy.deepcopy(plain), arguments(tmp_path, 4, **options), **parts))
    trainer = hp.hf.Trainer(sharded(plain), arguments(tmp_path, 2, **options), batch_spec=P("dp"), **parts)
    got = outcome(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert_equal([got["weights"], got["logs"][:-1]], [want["weights"], want["logs"][:-1]], **CLOSE)


class SFTTrainer(hp.hf.Trainer, trl.SFTTrainer):
    pass


@pytest.mark.parametrize("case", mostly_long(["lora", "packing"], "lora"))
def test_it_is_a_mixin_for_trl(backend, case, tmp_path):
    def run(kind, model, folder, rows, **spec):
        texts = datasets.Dataset.from_dict({"text": [" ".join(f"w{k}" for k in ids) for ids in sentences(13)]})
        options = dict(
            num_train_epochs=1, eval_strategy="epoch", gradient_accumulation_steps=2, packing=case == "packing"
        )
        args = arguments(folder, rows, trl.SFTConfig, max_length=12, pad_to_multiple_of=None, **options)
        lora = (
            peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"]) if case == "lora" else None
        )
        parts = dict(train_dataset=texts, eval_dataset=texts, processing_class=tokenizer(), peft_config=lora)
        return outcome(kind(model, args, **parts, **spec))

    plain = build(LLAMA)
    got = run(SFTTrainer, sharded(copy.deepcopy(plain)), tmp_path, 2, batch_spec=P("dp"))
    with alone() as other:
        assert_equal(got, run(trl.SFTTrainer, plain, other, 4), **CLOSE)


def test_the_stock_trainer_on_real_ranks_names_this_one(gloo, tmp_path):
    trainer = hf.Trainer(sharded(build(LLAMA)), arguments(tmp_path, 2), padding(), examples(16), examples(8))
    for run in (trainer.evaluate, trainer.train):
        with pytest.raises(ShardingError, match=r"Use hp\.hf\.Trainer"):
            run()


def test_ranks_know_who_logs_even_where_accelerate_sees_no_job(gloo, tmp_path):
    heard = []

    class Listener(hf.TrainerCallback):
        def on_log(self, args, state, control, **_):
            heard.append(state.is_world_process_zero and state.is_local_process_zero)

    args = arguments(tmp_path, 2, use_cpu=False, max_steps=1, dataloader_pin_memory=False)
    model = sharded(build(LLAMA, num_hidden_layers=1))
    hp.hf.Trainer(model, args, padding(), examples(4), callbacks=[Listener()], batch_spec=P("dp")).train()
    assert set(heard) == {dist.get_rank() == 0}


def test_misuse_is_told(tmp_path):
    args, model = arguments(tmp_path, 2), sharded(build(LLAMA))
    for make, message in [
        (lambda: hp.hf.Trainer(build(LLAMA), args), "distribute_module first"),
        (lambda: hp.hf.Trainer(args=args, model_init=lambda: model), "model_init"),
        (lambda: hp.hf.Trainer(model, arguments(tmp_path, 8, trl.GRPOConfig)), "seeds by rank"),
        (lambda: hp.hf.Trainer(model, args, batch_spec="dp"), "Give hp.P"),
        (lambda: hp.hf.Trainer(model, args, batch_spec=P("data")), "names the axis 'data'"),
        (lambda: hp.hf.Trainer(model, arguments(tmp_path, 2, torch_compile=True)), r"hp\.jit\(model, compile=True\)"),
    ]:
        with pytest.raises(ShardingError, match=message):
            make()

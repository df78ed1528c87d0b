"""`ps.hf.Trainer` on a mesh, against plain `Trainer` in one process with the whole batch."""

import json
import math
import os
import random

import pytest
import torch
from harness import poptorch_for, run, torchrun
from hf_models import Causal, Masked, tiny, transformers
from lora_models import adapted, peft
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

NAMES = ("data", "tensor")


def slow(value, **options):
    return pytest.param(value, marks=pytest.mark.slow, **options)


def samples(count, seed=0):
    """Rows differ in length, and in how many labels count. Some have none."""
    rows, generator = [], torch.Generator().manual_seed(seed)
    for index in range(count):
        ids = torch.randint(3, 37, (3 + index % 4,), generator=generator)
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < index % 5, -100)})
    return rows


def collate(rows):
    def padded(name, value):
        return nn.utils.rnn.pad_sequence([row[name] for row in rows], batch_first=True, padding_value=value)

    ids = padded("input_ids", 2)
    labels = padded("labels", -100) if rows[0]["labels"].ndim else torch.stack([row["labels"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 2).long(), "labels": labels}


def seeded(family, kind=None, **options):
    torch.manual_seed(0)
    return tiny(family, kind, **options).double()


def metrics(prediction):
    real = prediction.label_ids != -100
    return {"rows": len(real), "sum": float(prediction.predictions[real].sum())}


def build(
    make, shape, folder, kind=None, train=None, evaluate=None, collator=collate, shard=ps.parallelize, **settings
):
    """Plain Trainer if `shape` is None. The whole batch is always 6 rows."""
    model, rows = make(), 6 // (shape[0] if shape else 1)
    if shape:
        shard(model, ps.Mesh.from_shape(shape, NAMES if len(shape) == 2 else ("data", "context", "tensor")))
    defaults = {"use_cpu": True, "report_to": [], "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    defaults.update(optim="sgd", learning_rate=0.1, max_grad_norm=0.7, num_train_epochs=1)  # Adam would hide a scale
    defaults.update(per_device_train_batch_size=rows, per_device_eval_batch_size=rows)
    args = transformers.TrainingArguments(str(folder), **{**defaults, **settings})
    kind = kind or (ps.hf.Trainer if shape else transformers.Trainer)
    return kind(model, args, collator, train or samples(13), evaluate or samples(7, seed=1), compute_metrics=metrics)


def outcome(trainer, **options):
    trainer.train(**options)
    trainer.evaluate()
    kept = (
        "loss",
        "grad_norm",
        "learning_rate",
        "epoch",
        "eval_loss",
        "eval_rows",
        "eval_sum",
        "num_input_tokens_seen",
    )
    logs = [{key: float(log[key]) for key in kept if key in log} for log in trainer.state.log_history]
    return logs, ps.full_state_dict(trainer.model)


def assert_agree(results, expected):
    assert_close(results, [expected] * len(results), rtol=2e-5, atol=2e-6)  # transformers' losses are float32


def assert_trains_as_plain(make, shape, folder, **settings):
    results = run(lambda _: outcome(build(make, shape, folder, **settings)), math.prod(shape))
    assert_agree(results, expected := outcome(build(make, None, folder, **settings)))
    assert sum("loss" in log for log in expected[0]) > 1


@pytest.mark.parametrize("shape", [(2, 2), slow((3, 1)), slow((1, 3))])
def test_lora_with_accumulation_clipping_and_a_short_last_batch(shape, tmp_path):
    """13 rows leave one for the last batch, so other data replicas have none. So do the 7 that are evaluated."""
    settings = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "include_num_input_tokens_seen": "non_padding"}
    assert_trains_as_plain(adapted, shape, tmp_path, **settings)


@pytest.mark.slow
def test_a_second_run_shuffles_as_plain_trainers_does(tmp_path):
    def twice(shape):
        (trainer := build(adapted, shape, tmp_path)).evaluate()
        trainer.train()
        return outcome(trainer)

    assert_agree(run(lambda _: twice((2, 2)), 4), twice(None))


@pytest.mark.parametrize("shape", [(2, 2, 1), slow((1, 2, 2)), slow((1, 3, 1))])
def test_a_context_axis(shape, tmp_path):
    settings = {"gradient_accumulation_steps": 2, CHECKPOINTING: shape[0] == 1}
    assert_trains_as_plain(lambda: seeded("llama"), shape, tmp_path, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["simulator", "shm", "gloo"])
def test_a_context_axis_under_a_model_that_takes_no_count_of_labels(backend, tmp_path):
    def trained(_, shape):
        trainer = build(lambda: seeded("llama"), shape, tmp_path)
        trainer.model_accepts_loss_kwargs = False
        return outcome(trainer)

    assert_agree(run(trained, 4, (2, 2, 1), backend=backend), trained(None, None))


@pytest.mark.slow
def test_a_context_axis_of_another_name_splits_the_layers_and_the_logits(tmp_path):
    def body(group):
        torch.manual_seed(group.rank)  # `parallelize` leaves the weights along such an axis as they are
        model = ps.parallelize(tiny("llama").double(), ps.Mesh.from_shape((2, 1), ("sequence", "tensor")))
        args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, max_steps=1, save_strategy="no")
        trainer, shapes = ps.hf.Trainer(model, args, collate, samples(5), context_axis="sequence"), set()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape) or x, lambda x: x):
            trainer.train()
        assert {(5, 3, 19), (15, 37)} <= shapes and not shapes & {(5, 6, 19), (30, 37)}
        return ps.full_state_dict(model)

    assert_close(*run(body, 2), rtol=0, atol=0)


def fully_sharded(model, mesh):
    if mesh.size("tensor") > 1:
        ps.parallelize(model, mesh)
    ps.fully_shard(model.get_decoder().layers[0], mesh)
    ps.fully_shard(model, mesh)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: seeded("llama"), adapted], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("shape", [(2, 2), (2, 1)])
def test_fully_shard_trains_and_resumes(shape, make, tmp_path):
    """A data replica that has no rows in the last batch must still take part in backward."""

    def trained(_, shape, folder, resume=None):
        trainer = build(make, shape, tmp_path / folder, shard=fully_sharded, **SAVING, adam_epsilon=1e-4)
        trainer.evaluate()  # which prepares the model
        return outcome(trainer, resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))

    expected, count = trained(0, None, "plain"), math.prod(shape)
    results = run(trained, count, shape, "ours", backend="shm") + run(
        trained, count, shape, "out", "plain", backend="shm"
    )
    assert_agree([*results, trained(0, None, "out", "ours")], expected)


def classes(count):
    return [{**row, "labels": row["input_ids"][0] % 2} for row in samples(count)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = samples(count)

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


class Own(nn.Module):
    """It takes no count of labels, and has no `save_pretrained`."""

    def __init__(self):
        super().__init__()
        self.inner = seeded("llama")

    def forward(self, input_ids, attention_mask, labels):
        output = self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels)
        return {"loss": output.loss, "logits": output.logits}


class ByRows(Own):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.inner(input_ids=input_ids, attention_mask=attention_mask).logits
        loss = nn.functional.cross_entropy(logits.mT, labels, reduction="none").sum(1).mean()
        return {"loss": loss, "logits": logits}


IS_RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if IS_RENAMED else "gradient_checkpointing"
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
Classifier = transformers.AutoModelForSequenceClassification
CASES = {
    "masked": (lambda: seeded("bert", Masked, **NO_DROPOUT), {"gradient_accumulation_steps": 2}),
    "classes": (lambda: seeded("bert", Classifier, **NO_DROPOUT), {"train": classes(15), "evaluate": classes(8)}),
    "own module": (Own, {"max_grad_norm": 0, "gradient_accumulation_steps": 2}),
    "a mean over rows": (ByRows, {}),
    "stream": (adapted, {"train": Stream(13), "evaluate": Stream(7), "max_steps": 3}),
    "sized stream": (adapted, {"train": SizedStream(13), "evaluate": SizedStream(7)}),
    "drop_last": (adapted, {"dataloader_drop_last": True, "train": samples(16)}),
    "smoothing": (lambda: seeded("llama"), {"label_smoothing_factor": 0.1, CHECKPOINTING: True}),
}


@pytest.mark.parametrize("case", [name if name in ("own module", "stream") else slow(name) for name in CASES])
def test_other_models_and_datasets(case, tmp_path):
    assert_trains_as_plain(CASES[case][0], (2, 2), tmp_path, **CASES[case][1])


@pytest.mark.slow
def test_a_subclass_with_its_own_loss(tmp_path):
    class Doubled:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            return (2 * output.loss, output) if return_outputs else 2 * output.loss

    def trained(shape, base):
        return outcome(build(adapted, shape, tmp_path, type("Mine", (Doubled, base), {}), train=samples(12)))

    assert_agree(run(lambda _: trained((2, 2), ps.hf.Trainer), 4), trained(None, transformers.Trainer))


def by_class(self, logits, labels):
    return nn.functional.cross_entropy(logits, labels, weight=torch.tensor([1.0, 7]).double())


def by_sequence(self, logits, labels):
    terms = nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    self.accelerator.gather_for_metrics(terms.detach().sum(1))  # which a replica without rows must reach too
    return (terms.sum(1) / (labels != -100).sum(1).clamp(min=1)).mean()


def squares(self, logits, labels):
    return logits[:, :3].square().mean()


def largest(self, logits, labels):  # whose count cannot be seen
    return logits.new_ones(len(logits), 1).div(len(logits)).T.mm(logits[:, 0].amax(1, keepdim=True))[0, 0]


def summed(self, logits, labels):
    return logits[:, :3].square().sum()


def over_length(self, logits, labels):
    return logits[:, :3].square().sum() / len(logits)


def divided_first(self, logits, labels):
    return (logits[:, :3].square() / len(logits)).sum()


class FusedMean(torch.autograd.Function):
    """Its division is unseen, as in a kernel."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(weights := torch.full_like(x, 1 / len(x)))
        return (x * weights).sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def fused(self, logits, labels):
    return FusedMean.apply(logits[:, 0].square())


def two_means(self, logits, labels):
    tokens = (nn.functional.cross_entropy(logits.mT, labels, reduction="none") * (labels >= 0)).sum()
    return tokens / (labels >= 0).sum() - 3 * logits[:, 0].mean()


def with_loss(loss, base, **options):
    class Mine(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, **options)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(inputs["input_ids"], attention_mask=inputs["attention_mask"])
            value = loss(self, output.logits, inputs["labels"])
            return (value, output) if return_outputs else value

    return Mine


@pytest.mark.parametrize(
    "loss", [by_class, *map(slow, (by_sequence, squares, largest, summed, over_length, divided_first))]
)
def test_a_loss_that_is_no_mean_over_the_labels(loss, tmp_path):
    make, settings = CASES["classes"] if loss is by_class else (adapted, {})
    told = {"loss_weight": lambda input_ids, **_: len(input_ids)} if loss is largest else {}

    def trained(shape, base, **options):
        return outcome(build(make, shape, tmp_path, with_loss(loss, base, **options), **settings))

    assert_agree(run(lambda _: trained((2, 2), ps.hf.Trainer, **told), 4), trained(None, transformers.Trainer))


def speech(reduction):
    sizes = {"vocab_size": 13, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "conv_dim": (4,)}
    sizes.update(intermediate_size=5, conv_stride=(5,), conv_kernel=(10,), num_conv_pos_embedding_groups=2)
    zeros = [f"{name}_dropout" for name in ("hidden", "activation", "attention", "final")]
    sizes.update(layerdrop=0.0, mask_time_prob=0.0)
    config = transformers.Wav2Vec2Config(**sizes, **dict.fromkeys(zeros, 0.0), ctc_loss_reduction=reduction)
    torch.manual_seed(0)
    rows = [
        {"input_values": torch.randn(90), "labels": torch.tensor([3, 4, 5, *[-100] * 3][i % 3 :][:3])}
        for i in range(11)
    ]
    return transformers.Wav2Vec2ForCTC(config), rows


def pretraining(_):
    """Few rows have masked words, so some parts have none."""
    model = seeded("bert", transformers.AutoModelForPreTraining, **NO_DROPOUT)
    ids = torch.randint(3, 37, (11, 4))
    labels = ids.masked_fill(torch.arange(4) >= torch.tensor([0, 0, 0, 3, 1, 4, 2, 0, 1, 0, 2])[:, None], -100)
    return model, [{"input_ids": x, "labels": y, "next_sentence_label": x[0] % 2} for x, y in zip(ids, labels)]


def few_labels(_):
    rows = pretraining(None)[1]
    return seeded("llama"), [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows]


def whole_in_a_unit(model, mesh):
    ps.fully_shard(model, mesh)


@pytest.mark.parametrize(
    ("make", "how"),
    [
        (speech, "sum"),
        (pretraining, "two terms"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(speech, "mean"), (pretraining, "fully_shard")]),
        *(
            pytest.param(few_labels, how, marks=pytest.mark.slow)
            for how in ("counted", "smoothed", "two_means", "fused")
        ),
    ],
)
def test_each_term_is_weighed_by_what_it_is_a_mean_over(make, how, tmp_path):
    settings = {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}
    settings.update(label_smoothing_factor=0.1 * (how == "smoothed"), prediction_loss_only=True)
    settings["shard"] = whole_in_a_unit if how == "fully_shard" else ps.parallelize

    def trained(_, shape):
        (model, rows), kind = make(how), ps.hf.Trainer if shape else transformers.Trainer
        if loss := {"two_means": two_means, "fused": fused}.get(how):
            kind, rows = with_loss(loss, kind), [{**row, "attention_mask": torch.ones(4)} for row in rows]
        if how == "fused":  # it goes by the labels, of which each row then has as many
            rows = [{**row, "labels": row["input_ids"]} for row in rows]
        stack = torch.utils.data.default_collate
        return outcome(build(lambda: model, shape, tmp_path, kind, rows, rows[:7], stack, **settings))

    backend = {"backend": "shm"} if how == "fully_shard" else {}
    assert_agree(run(trained, 2, (2, 1), **backend), trained(None, None))


def test_a_loader_that_is_not_dealt_out_is_refused(tmp_path):
    class Undealt(ps.hf.Trainer):
        def get_train_dataloader(self, *_):
            return torch.utils.data.DataLoader(samples(3), 3, collate_fn=collate)

        get_eval_dataloader = get_train_dataloader

    def body(_):
        trainer = build(adapted, (2, 1), tmp_path, Undealt, max_steps=1)
        for call in (trainer.evaluate, trainer.train):
            with pytest.raises(ps.ShardError, match=r"is not dealt out.*self.accelerator.prepare\(loader\)"):
                call()

    run(body, 2)


@pytest.mark.slow
def test_the_count_of_operations_is_the_dense_models(tmp_path):
    def count(shape):
        (trainer := build(adapted, shape, tmp_path, train=samples(28)[1::4])).train()  # rows of one length
        return trainer.state.total_flos

    assert run(lambda _: count((2, 2)), 4) == [count(None)] * 4


@pytest.mark.slow
def test_generation_in_evaluation(tmp_path):
    def predicted(shape, *bases):
        model, rows = (
            seeded("llama"),
            [{"input_ids": row["input_ids"][:3], "labels": row["input_ids"][:3]} for row in samples(5)],
        )
        if shape:
            ps.parallelize(model, ps.Mesh.from_shape(shape, NAMES))
        args = transformers.Seq2SeqTrainingArguments(
            str(tmp_path), use_cpu=True, predict_with_generate=True, per_device_eval_batch_size=2 if shape else 4
        )
        args.generation_max_length = 6
        output = type("Mine", bases, {})(model, args, collate).predict(rows)
        return output.predictions, output.metrics["test_loss"]

    results = run(lambda _: predicted((2, 2), ps.hf.Trainer, transformers.Seq2SeqTrainer), 4)
    # Seq2SeqTrainer would count the last batch's one row as four.
    assert_agree(results, (predicted(None, transformers.Seq2SeqTrainer)[0], predicted(None, transformers.Trainer)[1]))


@pytest.mark.slow
def test_a_subclass_with_its_own_loader(tmp_path):
    def trained(shape, base):
        class Mine(base):
            def get_train_dataloader(self):
                loader = torch.utils.data.DataLoader(samples(13), self.args.train_batch_size, collate_fn=collate)
                return self.accelerator.prepare(loader)

        return outcome(build(adapted, shape, tmp_path, Mine))

    assert_agree(run(lambda _: trained((2, 1), ps.hf.Trainer), 2), trained(None, transformers.Trainer))


@pytest.mark.slow
def test_compilation_in_replica_processes(tmp_path):
    def body(_):
        return outcome(build(adapted, (1, 2), tmp_path, torch_compile_backend="eager", **SAVING))

    assert_agree(run(body, 2, backend="shm"), outcome(build(adapted, None, tmp_path, **SAVING)))


@pytest.mark.slow
def test_one_replica_logs_and_all_get_the_predictions(tmp_path, capsys):
    def body(_):
        trainer = build(adapted, (2, 2), tmp_path)
        trainer.train()
        return trainer.predict(samples(7))[:2]

    results = run(body, 4)
    assert capsys.readouterr().out.count("'grad_norm'") == 3
    (plain := build(adapted, None, tmp_path)).train()
    logits, labels, _ = plain.predict(samples(7))
    for own_logits, own_labels in results:
        assert_close((own_logits[labels != -100], own_labels), (logits[labels != -100], labels), rtol=2e-5, atol=2e-6)


def noisy(rows):
    """As the collators for masked models do, it draws random numbers."""
    batch = collate(rows)
    batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.2] = random.randrange(3, 37)
    return batch


SAVING = {"optim": "adamw_torch", "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 2, "max_steps": 5}


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: adapted(lora_dropout=0.3), lambda: seeded("gpt2"), Own])
def test_resuming_on_the_same_mesh_is_exact_with_dropout(make, tmp_path):
    def body(_, resume):
        return outcome(build(make, (2, 2), tmp_path, **SAVING), resume_from_checkpoint=resume)

    whole, resumed = run(body, 4, None), run(body, 4, str(tmp_path / "checkpoint-2"))
    assert_close([*whole, *resumed], [whole[0]] * 8, rtol=0, atol=0)


@pytest.mark.slow
def test_resuming_on_another_mesh_and_from_or_by_plain_trainer(tmp_path):
    def resumed(_, shape, source):
        folder = tmp_path / source / "checkpoint-2"
        return outcome(build(adapted, shape, tmp_path / "out", **SAVING), resume_from_checkpoint=str(folder))

    expected = outcome(build(adapted, None, tmp_path / "plain", **SAVING))
    run(lambda _: build(adapted, (2, 2), tmp_path / "ours", **SAVING).train(), 4)
    assert_agree(
        [*run(resumed, 3, (1, 3), "ours"), *run(resumed, 2, (1, 2), "plain"), resumed(0, None, "ours")], expected
    )
    dense = peft.PeftModel.from_pretrained(seeded("llama"), tmp_path / "ours" / "checkpoint-5")
    assert_agree([dense.state_dict()], expected[1])


@pytest.mark.slow
def test_resuming_from_an_optimizer_in_the_earlier_format(tmp_path):
    class Earlier(ps.hf.Trainer):
        def _save_optimizer_and_scheduler(self, folder):
            ps.save(self.model, f"{folder}/optimizer.safetensors", self.optimizer.optimizer)
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), f"{folder}/scheduler.pt")

    def body(_, kind, resume):
        return outcome(build(adapted, (1, 2), tmp_path, kind, **SAVING), resume_from_checkpoint=resume)

    assert_close(run(body, 2, Earlier, None), run(body, 2, None, str(tmp_path / "checkpoint-2")), rtol=0, atol=0)


@pytest.mark.gpu
def test_each_replica_stays_on_its_own_gpu(tmp_path):
    def body(_):
        own, mesh = torch.cuda.current_device(), ps.Mesh.from_shape((2, 1), NAMES, "cuda")
        model = ps.parallelize(tiny("llama"), mesh)
        args = transformers.TrainingArguments(str(tmp_path), max_steps=1, report_to=[], dataloader_pin_memory=False)
        torch.cuda.set_device(0)  # as that does where no launcher has set LOCAL_RANK
        ps.hf.Trainer(model, args, collate, samples(16)).train()
        return own, torch.cuda.current_device(), model.device.index

    assert run(body, 2, backend="nccl") == [(0, 0, 0), (1, 1, 1)]


@pytest.mark.slow
def test_a_random_collator_agrees_within_tensor_groups_on_a_new_mesh(tmp_path):
    def body(_, shape, resume):
        return outcome(build(adapted, shape, tmp_path, collator=noisy, **SAVING), resume_from_checkpoint=resume)

    run(body, 2, (2, 1), None)
    first, *others = run(body, 3, (1, 3), str(tmp_path / "checkpoint-2"))
    assert_close(others, [first] * 2, rtol=0, atol=0)


def test_shuffling_by_length_gives_each_sample_to_one_data_replica(tmp_path):
    def body(group):
        rows = [{"input_ids": torch.full((1 + i % 3,), 3 + i), "labels": torch.zeros(1 + i % 3)} for i in range(20)]
        trainer = build(adapted, (2, 1), tmp_path, train=rows, train_sampling_strategy="group_by_length")
        torch.manual_seed(group.rank)
        batches = ((batch, trainer.accelerator.rows) for batch in trainer.get_train_dataloader())
        return [first for batch, count in batches for first in batch["input_ids"][:count, 0].tolist()]

    first, second = run(body, 2)
    assert sorted(first + second) == list(range(3, 23))


def test_data_replicas_draw_their_own_masks(tmp_path):
    def body(_):
        trainer, draws = build(adapted, (2, 2), tmp_path, train=samples(1) * 6), []
        trainer.model.get_input_embeddings().register_forward_hook(lambda *_: draws.append(torch.rand(()).item()))
        trainer.train()
        return draws

    a, b, c, d = run(body, 4)
    assert a == b != c == d


@pytest.mark.slow
def test_the_best_model_is_loaded_and_old_checkpoints_go(tmp_path):
    settings = {**SAVING, "eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 1, "max_steps": 4}
    settings.update(load_best_model_at_end=True, metric_for_best_model="epoch", greater_is_better=False)

    def trained(shape, folder):
        trainer = build(lambda: seeded("llama"), shape, folder, **{**settings, "metric_for_best_model": "step"})
        trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
        return outcome(trainer)

    assert_agree(run(lambda _: trained((2, 2), tmp_path / "ours"), 4), expected := trained(None, tmp_path / "plain"))
    assert os.listdir(tmp_path / "ours") == ["checkpoint-2"]
    assert_agree([Causal.from_pretrained(tmp_path / "ours" / "checkpoint-2").state_dict()], expected[1])


@pytest.mark.slow
def test_mixed_precision(tmp_path):
    def losses(shape):
        trainer = build(lambda: adapted().float(), shape, tmp_path, bf16=True)
        return [log["loss"] for log in outcome(trainer)[0] if "loss" in log]

    assert_close(run(lambda _: losses((2, 2)), 4), [losses(None)] * 4, rtol=0.02, atol=0)  # 8 bits


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto_find_batch_size": True}, "does not take auto_find_batch_size"),
        ({"fp16": True}, "does not take fp16, .* use bf16"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance"),
        ({"optim": "lomo"}, "'lomo' steps before"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, tmp_path):
    with pytest.raises(ps.ShardError, match=message):
        build(adapted, (1, 1), tmp_path, **settings)


def test_models_that_cannot_work_are_refused():
    with pytest.raises(ps.ShardError, match="is not sharded"):
        ps.hf.Trainer(tiny("llama"))
    with pytest.raises(ps.ShardError, match="no model_init"):
        ps.hf.Trainer(model_init=lambda: tiny("llama"))
    with poptorch_for("double"), pytest.raises(ps.ShardError, match="does not run on the IPU"):
        ps.hf.Trainer(ps.parallelize(tiny("llama"), ps.Mesh.from_shape((2,), device_type="ipu")))


def test_replicas_that_differ_are_refused(tmp_path):
    class Bypassing(ps.hf.Trainer):
        def training_step(self, model, inputs, count):
            return transformers.Trainer.training_step(self, model, inputs, count)

    def body(group):
        with pytest.raises(ps.ShardError, match=r"different \[seed, data_seed\]"):
            build(adapted, (1, 2), tmp_path, seed=group.rank)
        with pytest.raises(ps.ShardError, match='deals batches over the axis "data"'):
            ps.hf.Trainer(ps.parallelize(adapted(), ps.Mesh.from_shape((2, 1), NAMES), axis="data"))
        with pytest.raises(ps.ShardError, match="passed different batches"):
            build(adapted, (1, 2), tmp_path, train=samples(6, seed=group.rank)).train()
        with pytest.raises(ps.ShardError, match=r"call super\(\).training_step"):
            build(adapted, (2, 1), tmp_path, Bypassing, max_steps=1).train()

    run(body, 2)


SCRIPT = """
import json, sys, torch, poptorch_shard as ps
sys.path[:0] = ["tests", "tests/hf"]
from test_hf_trainer import SAVING, adapted, build, outcome

outcome(build(adapted, (2, 2), sys.argv[1], **SAVING))
trainer = build(adapted, (2, 2), sys.argv[1], **SAVING, dataloader_num_workers=1)
logs, _ = outcome(trainer, resume_from_checkpoint=f"{sys.argv[1]}/checkpoint-2")
if trainer.is_world_process_zero():
    print("logs:", json.dumps(logs))
"""


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = torchrun(4, tmp_path / "script.py", tmp_path / "ours")
    assert done.returncode == 0 and done.stdout.count("'grad_norm'") == 5 + 3, done.stderr
    expected, _ = outcome(build(adapted, None, tmp_path / "plain", **SAVING))
    assert_agree([json.loads(done.stdout.partition("logs:")[2])], expected)

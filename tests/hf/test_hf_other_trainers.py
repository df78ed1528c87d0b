"""Trainers that build on transformers' own, and read weights themselves, give the dense results."""

import math
import re

import pytest
import torch
from harness import python, run
from hf_models import line, tiny, transformers
from lora_models import adapted, peft
from torch.testing import assert_close

import poptorch_shard as ps

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

WORDS = ["[UNK]", "[BOS]", "[PAD]", "[EOS]", *(f"w{number}" for number in range(33))]
SETTINGS = {"use_cpu": True, "report_to": [], "logging_steps": 1, "disable_tqdm": True, "bf16": False, "max_steps": 3}
SETTINGS.update(learning_rate=0.05, optim="sgd", per_device_train_batch_size=2)


def tokenizer():
    import tokenizers

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "[UNK]", "bos_token": "[BOS]", "pad_token": "[PAD]", "eos_token": "[EOS]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def texts(*columns):
    def text(seed):
        return "".join(f" w{(7 * seed + 5 * place) % 33}" for place in range(2 + seed % 4)) + " "

    rows = [{name: text(3 * row + index) for index, name in enumerate(columns)} for row in range(6)]
    return pytest.importorskip("datasets").Dataset.from_list(rows)


def losses_of(trainer):
    trainer.train()
    return [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]


def trl_run(shape, method, how, folder):
    """The losses in training and evaluation, and the weights. The whole batch is 4 rows."""
    import trl

    kind, options = getattr(trl, f"{method}Trainer"), {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "in")
    if how == "adapted":
        torch.manual_seed(0)
        model = adapted("llama").float()
    elif how == "peft_config":
        options["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    elif how == "ref_model":
        options["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(folder / "in")
    if shape:
        mesh = ps.Mesh.from_shape(tuple(shape.values()), tuple(shape))
        for each in filter(None, (model, options.get("ref_model"))):
            ps.parallelize(each, mesh)
        kind = type("Sharded", (kind, ps.hf.Trainer), {})
    settings = {**SETTINGS, "per_device_train_batch_size": 4 // (shape or {}).get("data", 1), "save_strategy": "no"}
    settings["per_device_eval_batch_size"] = settings["per_device_train_batch_size"]
    settings.update({"precompute_ref_log_probs": True} if how == "precomputed" else {})
    arguments = getattr(trl, f"{method}Config")(str(folder), **settings)
    data = texts("prompt", "chosen", "rejected") if method == "DPO" else texts("text")
    if how == "precomputed":  # which keeps its results beside the dataset's own files
        data = data.load_from_disk(folder / "data")
    trainer = kind(
        model, args=arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **options
    )
    reference = getattr(trainer, "ref_model", None)
    assert reference is None or isinstance(reference.lm_head.weight, ps.SplitTensor) == bool(shape)
    return losses_of(trainer), trainer.evaluate()["eval_loss"], ps.full_state_dict(trainer.model)


TENSOR, BOTH, CONTEXT = {"tensor": 3}, {"data": 2, "tensor": 2}, {"context": 2, "tensor": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "how", "shape"),
    [
        ("SFT", "all weights", TENSOR),
        ("SFT", "adapted", TENSOR),
        ("SFT", "peft_config", BOTH),
        ("SFT", "peft_config", CONTEXT),
        ("DPO", "adapted", TENSOR),
        ("DPO", "peft_config", BOTH),
        ("DPO", "ref_model", TENSOR),
        ("DPO", "its own reference", BOTH),
        ("DPO", "its own reference", CONTEXT),
        ("DPO", "precomputed", BOTH),
    ],
    ids=lambda value: " and ".join(value) if isinstance(value, dict) else value,
)
def test_trl(method, how, shape, tmp_path):
    """Of the 6 rows, the last batch leaves one data replica none."""
    pytest.importorskip("trl")
    tiny("llama").save_pretrained(tmp_path / "in")
    texts("prompt", "chosen", "rejected").save_to_disk(tmp_path / "data")
    results = run(lambda _: trl_run(shape, method, how, tmp_path), math.prod(shape.values()), backend="shm")
    for cached in (tmp_path / "data").glob("cache-*"):
        cached.unlink()
    expected = trl_run(None, method, how, tmp_path)
    assert len({loss for loss, _ in expected[0]}) == 3
    assert_close(results, [expected] * len(results), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("has_own_loss", [False, True])
def test_a_prediction_step_that_does_not_call_super_gives_the_whole_batchs_loss(has_own_loss, tmp_path):
    """The rows have unequal numbers of labels, and the last batch leaves one data replica none."""
    ids = torch.arange(3, 33).view(6, 5)
    rows = [{"input_ids": x, "labels": x.masked_fill(torch.arange(5) <= i % 4, -100)} for i, x in enumerate(ids)]

    class Own(transformers.Trainer):
        @torch.no_grad()
        def prediction_step(self, model, inputs, *_, **__):
            out = model(**inputs)
            return out.logits.square().mean() if has_own_loss else out.loss, None, None

    def evaluated(group):
        torch.manual_seed(0)
        model, kind = tiny("llama"), Own
        if group is not None:
            ps.parallelize(model, ps.Mesh.from_shape((2, 1), ("data", "tensor")))
            kind = type("Sharded", (Own, ps.hf.Trainer), {})
        arguments = transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=2 if group else 4, **SETTINGS)
        return kind(model, arguments).evaluate(rows)["eval_loss"]

    assert run(evaluated, 2) == pytest.approx([evaluated(None)] * 2, rel=1e-6)


@pytest.mark.slow
def test_sentence_transformers_trains_resumes_and_saves_a_dense_folder(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny("bert", transformers.AutoModel, hidden_dropout_prob=0, attention_probs_dropout_prob=0).save_pretrained(
        tmp_path / "in"
    )
    tokenizer().save_pretrained(tmp_path / "in")

    def trained(group, folder, checkpoint=None):
        import sentence_transformers as library
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        model, kind = (
            library.SentenceTransformer(str(tmp_path / "in"), device="cpu"),
            library.SentenceTransformerTrainer,
        )
        if group is not None:
            ps.parallelize(model, line())
            kind = type("Sharded", (kind, ps.hf.Trainer), {})
        arguments = library.SentenceTransformerTrainingArguments(str(folder), save_steps=2, **SETTINGS)
        trainer = kind(model, arguments, texts("anchor", "positive"), loss=MultipleNegativesRankingLoss(model))
        trainer.train(checkpoint)
        trainer.save_model()

    trained(None, tmp_path / "dense")
    run(trained, 2, tmp_path / "sharded", backend="shm")
    run(trained, 3, tmp_path / "resumed", str(tmp_path / "sharded" / "checkpoint-2"), backend="shm")
    folders = [tmp_path / name for name in ("dense", "sharded", "resumed", "in")]
    dense, *others, start = (library.SentenceTransformer(str(each), device="cpu").state_dict() for each in folders)
    assert_close(others, [dense] * 2, rtol=1e-4, atol=1e-5)
    assert any(not torch.allclose(dense[name], start[name], atol=1e-3) for name in dense)


@pytest.mark.slow
def test_plain_trainer_that_sees_no_other_replica(tmp_path):
    def trained(group):
        torch.manual_seed(0)
        model = tiny("llama") if group is None else ps.parallelize(tiny("llama"), line())
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 33).view(6, 5)]
        arguments = transformers.TrainingArguments(str(tmp_path), save_strategy="no", **SETTINGS)
        return losses_of(transformers.Trainer(model, arguments, train_dataset=rows)), ps.full_state_dict(model)

    assert_close(run(trained, 2, backend="shm"), [trained(None)] * 2, rtol=1e-4, atol=1e-5)


@pytest.mark.models
@pytest.mark.timeout(400)
def test_the_example_prints_the_dense_losses_of_smollm2(tmp_path):
    pytest.importorskip("trl")
    done = python("examples/finetune_trl.py", "--steps=3", "--output", tmp_path, timeout=380)
    assert done.returncode == 0, done.stderr
    sharded, dense = zip(*(map(float, row) for row in re.findall(r"^ +\d+ +(\S+) +(\S+)$", done.stdout, re.M)))
    assert len(dense) == 3 and sharded == pytest.approx(dense, abs=2e-4) and dense[2] < dense[0]
    assert peft.PeftConfig.from_pretrained(tmp_path).r == 8

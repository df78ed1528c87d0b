"""Adapters' folders: `from_pretrained(adapter=)`, `save_pretrained` and `ps.load`, against plain peft."""

import copy
import json

import pytest
import torch
from harness import run
from hf_models import IDS, Causal, assert_same, edit, line, stored, tiny, transformers
from lora_models import config, peft
from torch.testing import assert_close

import poptorch_shard as ps

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|fan_in_fan_out)")

Classifier = transformers.AutoModelForSequenceClassification
CASES = {
    "all-linear": ("llama", Causal, config(init_lora_weights=True)),
    "Conv1D": ("gpt2", Causal, config(lora_dropout=0.1, task_type=None)),
    "vocabulary": ("mistral", Causal, config(["embed_tokens", "lm_head", "o_proj"], init_lora_weights="gaussian")),
    "saved": ("llama", Causal, config(["v_proj"], modules_to_save=["lm_head", "mlp"], bias="all")),
    "tied": ("llama", Causal, config(["v_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "classifier": ("bert", Classifier, config(["query", "value"], task_type="SEQ_CLS")),
}


def base(case, tmp_path):
    family, kind, adapter = CASES[case]
    tiny(family, kind).save_pretrained(tmp_path / "base")
    return kind, str(tmp_path / "base"), adapter


def plain(kind, folder, adapter):
    model = kind.from_pretrained(folder)
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**adapter.to_dict())).eval()


def trained(model):
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def summary(model):
    trains = {name: p.requires_grad for name, p in model.named_parameters()}
    return (type(model), trains, {each.training for each in model.modules()}), ps.full_state_dict(model)


def assert_are(results, dense):
    facts, tensors = summary(dense)
    for own_facts, own_tensors in results:
        assert own_facts == facts
        assert_same(own_tensors, tensors)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_config_gives_pefts_model_with_the_same_random_numbers(case, tmp_path):
    kind, folder, adapter = base(case, tmp_path)

    def body(group):
        torch.manual_seed(1 + group.rank)  # the first one's counts
        model = ps.hf.from_pretrained(kind, folder, line(), adapter=adapter)
        assert adapter.base_model_name_or_path is None
        assert_close(model(input_ids=IDS).logits, logits, rtol=1e-4, atol=1e-5)
        return summary(model)

    logits = (dense := plain(kind, folder, adapter))(input_ids=IDS).logits.detach()
    assert_are(run(body, 3), dense)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_saved_adapter_loads_and_is_saved_as_peft_does(case, tmp_path):
    kind, folder, adapter = base(case, tmp_path)
    trained(plain(kind, folder, adapter)).save_pretrained(theirs := tmp_path / "theirs")

    def body(_):
        model, info = ps.hf.from_pretrained(kind, folder, line(), adapter=theirs, output_loading_info=True)
        ps.hf.save_pretrained(model, tmp_path / "ours")
        assert not info["missing_keys"]
        return summary(model)

    results = run(body, 3)
    assert_same(stored(tmp_path / "ours"), stored(theirs))
    ours, pefts = (json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in ("ours", "theirs"))
    assert {**ours, "target_modules": set(ours["target_modules"])} == {
        **pefts,
        "target_modules": set(pefts["target_modules"]),
    }
    dense = peft.PeftModel.from_pretrained(kind.from_pretrained(folder), tmp_path / "ours", is_trainable=True)
    assert_are(results, dense.eval())


def test_several_adapters_round_trip_and_the_merged_model_saves(tmp_path):
    def make(seed):
        model = plain(kind, folder, adapter)
        torch.manual_seed(seed)
        model.add_adapter("other", config(["q_proj"], r=2))
        return trained(model)

    def body(_):
        ps.hf.save_pretrained(torch.compile(ps.parallelize(make(0), line())), tmp_path / "both")
        ps.load(model := ps.parallelize(make(5), line()), tmp_path / "both")
        state = ps.full_state_dict(model)
        with pytest.raises(ps.ShardError, match="would write one replica's shards"):
            model.save_pretrained(tmp_path / "shards")
        with pytest.raises(ps.ShardError, match="part of a model with adapters"):
            ps.hf.save_pretrained(model.get_base_model().model, tmp_path / "part")
        ps.hf.save_pretrained(model.merge_and_unload(), tmp_path / "merged")
        return state

    kind, folder, adapter = base("all-linear", tmp_path)
    assert_same(run(body, 2), [make(0).state_dict()] * 2)
    make(0).save_pretrained(tmp_path / "theirs")
    assert_same(stored(tmp_path / "both" / "other"), stored(tmp_path / "theirs" / "other"))
    assert_close(kind.from_pretrained(tmp_path / "merged").state_dict(), make(0).merge_and_unload().state_dict())


def test_an_adapter_that_transformers_added_is_saved_as_it_does(tmp_path):
    def make(seed):
        model = Causal.from_pretrained(folder)
        torch.manual_seed(seed)
        model.add_adapter(config(["q_proj", "down_proj"]))
        return model

    def body(_):
        ps.hf.save_pretrained(ps.parallelize(make(0), line()), tmp_path / "ours")
        ps.load(model := ps.parallelize(make(1), line()), tmp_path / "theirs")
        return ps.full_state_dict(model)

    _, folder, _ = base("all-linear", tmp_path)
    make(0).save_pretrained(tmp_path / "theirs")
    assert_same(run(body, 2), [make(0).state_dict()] * 2)
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))


def test_what_trains_but_is_no_part_of_the_adapter_is_refused(tmp_path):
    model = plain(*base("all-linear", tmp_path))
    model.get_base_model().model.norm.requires_grad_()
    with pytest.raises(ps.ShardError, match="no place for base_model.model.model.norm.weight, which this model trains"):
        run(lambda _: ps.hf.save_pretrained(ps.parallelize(copy.deepcopy(model), line()), tmp_path / "adapter"), 2)
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    "settings",
    [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"alora_invocation_tokens": [3, 4]}],
    ids=str,
)
def test_an_adapter_that_computes_something_else_is_refused(settings, tmp_path):
    def make(**settings):
        torch.manual_seed(0)
        return peft.get_peft_model(tiny("llama"), config(["q_proj"], **{"init_lora_weights": True, **settings}))

    (saved := trained(make(**settings))).save_pretrained(tmp_path)
    with pytest.raises(ps.ShardError, match=f"has {next(iter(settings))}=.* the saved config"):
        ps.load(make(), tmp_path)
    ps.load(same := make(**settings), tmp_path)
    assert_close(same.state_dict(), saved.state_dict())


def without(word):
    return lambda tensors: {key: value for key, value in tensors.items() if word not in key}


def setting(**fields):
    return lambda folder: (path := folder / "adapter_config.json").write_text(
        json.dumps({**json.loads(path.read_text()), **fields})
    )


WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit(folder / WEIGHTS, without("up_proj.lora_B")), "it lacks .*up_proj.lora_B.weight"),
        (setting(target_modules=["q_proj"]), "the model lacks .*lora_A"),
        (setting(r=2), r"has shape \(3, 19\) there and \(2, 19\) here"),
        (setting(init_lora_weights="pissa"), "'pissa' needs the dense weights"),
        (setting(peft_type="NEW"), "adapter_config.json"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "nothing is unpickled"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), WEIGHTS),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(damage, message, tmp_path):
    def body(_):
        with pytest.raises(ps.ShardError, match=message):
            ps.hf.from_pretrained(kind, folder, line(), adapter=tmp_path / "adapter")

    kind, folder, adapter = base("all-linear", tmp_path)
    plain(kind, folder, adapter).save_pretrained(tmp_path / "adapter")
    damage(tmp_path / "adapter")
    run(body, 2)


def test_other_adapters_are_refused(tmp_path):
    def body(_):
        for bad, message in [
            (peft.IA3Config(), "peft's IA3"),
            ({"r": 2}, "must be a peft.LoraConfig"),
            (folder, "no adapter"),
        ]:
            with pytest.raises(ps.ShardError, match=message):
                ps.hf.from_pretrained(kind, folder, line(), adapter=bad)
        with pytest.raises(ps.ShardError, match="pass the base model, and this as adapter="):
            ps.hf.from_pretrained(kind, tmp_path / "adapter", line())
        model = ps.hf.from_pretrained(kind, folder, line(), adapter=config(lora_alpha=9))
        with pytest.raises(ps.ShardError, match="lora_alpha=5, and the model's 9"):
            ps.load(model, tmp_path / "adapter")

    kind, folder, adapter = base("all-linear", tmp_path)
    plain(kind, folder, adapter).save_pretrained(tmp_path / "adapter")
    run(body, 2)


def test_methods_that_replace_weights_name_a_way_out(tmp_path):
    kind, folder, adapter = base("all-linear", tmp_path)
    (dense := trained(plain(kind, folder, adapter))).save_pretrained(saved := str(tmp_path / "adapter"))

    def body(_):
        model = ps.hf.from_pretrained(kind, folder, line())
        with pytest.raises(ps.ShardError, match="resize the dense model.*ps.hf.from_pretrained"):
            model.resize_token_embeddings(40, mean_resizing=False)
        with pytest.raises(ps.ShardError, match="adapter= .*PeftModel.from_pretrained"):
            model.load_adapter(saved)
        return peft.PeftModel.from_pretrained(ps.hf.from_pretrained(kind, folder, line()), saved)(IDS).logits.detach()

    assert_close(run(body, 2), [dense(IDS).logits] * 2)

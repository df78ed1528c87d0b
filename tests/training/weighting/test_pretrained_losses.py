"""The built-in losses of transformers models are found through subclasses and wrappers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 37, "num_hidden_layers": 1, "num_attention_heads": 3, "hidden_size": 12, "intermediate_size": 7}
SIZES.update(pad_token_id=0, initializer_range=0.3)
IDS = torch.randint(1, 30, (5, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(6) >= torch.tensor([[6], [2], [5], [0], [3]]), -100)

PACKED = torch.arange(6) % torch.tensor([[3], [2], [3], [6], [3]])


class Mine(transformers.LlamaForCausalLM):
    pass


class MyMasked(transformers.BertForMaskedLM):
    pass


def llama():
    return Mine(transformers.LlamaConfig(**SIZES))


def bert(kind=MyMasked):
    return kind(transformers.BertConfig(**SIZES))


def gemma3():
    vision = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 7}
    text = {**SIZES, "num_key_value_heads": 3, "head_dim": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config)


def bart_decoder():  # a causal model whose loss does not shift the labels
    sizes = {"d_model": 12, "decoder_layers": 1, "decoder_attention_heads": 3, "decoder_ffn_dim": 7}
    return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=37, init_std=0.3, **sizes))


def t5():
    sizes = {"d_model": 12, "d_kv": 4, "d_ff": 7, "num_layers": 1, "num_heads": 3, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=37, **sizes))


def mixtral():
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_key_value_heads=3, experts_implementation="eager")
    )


def phi3():  # whose rotary table changes from 4 positions on
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [3.0, 9.0], "rope_theta": 10.0}
    sizes = {"max_position_embeddings": 16, "original_max_position_embeddings": 4, "bos_token_id": 1, "eos_token_id": 1}
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**SIZES, **sizes, rope_parameters=rope))


def own_loss(model):
    model.loss_function = lambda logits, labels, **_: -logits.log_softmax(-1)[labels >= 0][:, 0].mean()
    return model


class Wrapper(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.lm, self.call = llama(), call

    def forward(self, *args, **kwargs):
        return self.call(self.lm, *args, **kwargs)


def mean_of_rows(lm, ids, labels):
    logits = lm(ids, labels=labels).logits
    return F.cross_entropy(logits.mT, labels, reduction="none").mean()


PADDED = (IDS,), {"labels": LABELS}
CASES = {
    "subclass": (llama, *PADDED),
    "num_items_in_batch": (llama, (IDS,), {"labels": LABELS, "num_items_in_batch": torch.tensor(9)}),
    "shift_labels": (llama, (IDS,), {"labels": IDS, "shift_labels": LABELS}),
    "return_dict=False": (llama, (IDS,), {"labels": LABELS, "return_dict": False}),
    "masked subclass": (bert, *PADDED),
    "ignores num_items_in_batch": (bert, (IDS,), {"labels": LABELS, "num_items_in_batch": 9}),
    "multimodal": (gemma3, *PADDED),
    "unshifted": (bart_decoder, *PADDED),
    "encoder-decoder": (t5, *PADDED),
    "one dict": (lambda: Wrapper(lambda lm, batch: lm(**batch)), ({"input_ids": IDS, "labels": LABELS},), {}),
    "makes its labels": (
        lambda: Wrapper(lambda lm, ids, mask: lm(ids, labels=ids.masked_fill(~mask, -100)).loss),
        (IDS, LABELS >= 0),
        {},
    ),
    "own mean of rows": (lambda: Wrapper(mean_of_rows), *PADDED),
    "own loss function": (lambda: own_loss(llama()), *PADDED),
    "long rows": (llama, (IDS.repeat(1, 25),), {"labels": F.pad(LABELS, (144, 0), value=-100)}),
    "experts": (mixtral, *PADDED),
    "longrope": (phi3, (IDS,), {"labels": IDS, "use_cache": False, "position_ids": PACKED}),
    "own classes": (
        lambda: Wrapper(lambda lm, ids, labels: F.cross_entropy(lm(ids).logits[:, -1], labels)),
        (IDS,),
        {"labels": IDS[:, 0]},
    ),
}
HAVE_A_PLAN = [name for name in CASES if name not in ("multimodal", "unshifted", "encoder-decoder")]


def loss_in(output):
    return output if torch.is_tensor(output) else output[0]


@pytest.mark.parametrize(("name", "tensor"), [*((name, 1) for name in CASES), *((name, 2) for name in HAVE_A_PLAN)])
def test_the_dense_loss_and_update(name, tensor):
    make, args, kwargs = CASES[name]
    torch.manual_seed(0)
    dense = make().double().eval()
    loss = loss_in(dense(*args, **kwargs))
    loss.backward()
    torch.optim.SGD(dense.parameters(), lr=1.0).step()

    def body(_):
        mesh, model = ps.Mesh.from_shape((2, tensor), ("data", "tensor")), make().double().eval()
        model = ps.parallelize(model, mesh) if tensor > 1 else model
        evaluated = loss_in(ps.inference_model(model, mesh)(*args, **kwargs))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=1.0), mesh, accumulation_steps=2)
        return evaluated, step(*args, **kwargs), ps.full_state_dict(model)

    actual = run(body, 2 * tensor)
    expected = (loss.detach(), loss.detach(), dense.state_dict())
    assert_close(actual, [expected] * (2 * tensor), rtol=1.3e-6, atol=1e-5)  # float32's, in which these take the loss


@pytest.mark.parametrize(
    ("make", "kwargs"),
    [
        (lambda: bert(transformers.BertForPreTraining), {"next_sentence_label": IDS[:, 0] % 2}),
        (mixtral, {"output_router_logits": True}),
    ],
    ids=["two means", "balanced experts"],
)
def test_micro_batches_refuse_terms_that_they_cannot_weigh(make, kwargs):
    model = make()
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), ps.Mesh([0]), accumulation_steps=2)
    with pytest.raises(ps.ShardError, match="cannot give the whole batch's result.*loss_weight"):
        step(IDS, labels=LABELS, **kwargs)


def test_local_batches_refuse_a_count_that_could_be_either():
    def body(_):
        model, mesh = llama(), ps.Mesh([0, 1], ("data",))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh, batch="local")
        with pytest.raises(ps.ShardError, match="num_items_in_batch could be.*leave it out"):
            step(IDS, labels=LABELS, num_items_in_batch=9)

    run(body, 2)


def test_assert_matches_dense_in_training_mode_with_padded_labels_on_a_data_axis():
    def make():
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=1, eos_token_id=1))

    ps.testing.assert_matches_dense(make, {"input_ids": IDS, "labels": LABELS}, 2, training=True, data_replicas=2)


def gemma2():
    sizes = {**SIZES, "num_key_value_heads": 3, "head_dim": 4, "final_logit_softcapping": 1.0}
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes))


class KeepsLogits(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        self.kept = output.logits
        return output


def hooked(model, part):
    part.register_forward_hook(lambda _, __, out: setattr(model, "kept", getattr(out, "logits", out)))


@pytest.mark.parametrize(
    ("make", "change", "gathers"),
    [
        (llama, None, False),
        (lambda: transformers.PhiForCausalLM(transformers.PhiConfig(**SIZES)), None, False),  # its head has a bias
        (gemma2, None, True),
        (lambda: KeepsLogits(transformers.LlamaConfig(**SIZES)), None, True),
        (llama, lambda model: hooked(model, model), True),
        (llama, lambda model: hooked(model, model.lm_head), True),
    ],
    ids=["llama", "bias", "capped", "own forward", "a hook on the model", "a hook on the head"],
)
def test_a_step_gathers_logits_only_if_something_may_read_them(make, change, gathers):
    torch.manual_seed(0)
    dense = make()
    output = dense(IDS, labels=LABELS)
    output.loss.backward()
    torch.optim.SGD(dense.parameters(), lr=0.1).step()

    def body(_):
        mesh = ps.Mesh([0, 1, 2])
        model = copy.deepcopy(ps.parallelize(make(), mesh))
        if change:
            change(model)
        with ps.collectives.record() as calls:
            loss = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh)(IDS, labels=LABELS)
        assert any(call.op == "all_gather" for call in calls) == gathers
        assert_close(getattr(model, "kept", output.logits), output.logits)
        assert type(model(IDS).logits) is torch.Tensor
        return loss, ps.full_state_dict(model)

    assert_close(run(body, 3), [(output.loss.detach(), dense.state_dict())] * 3)


def test_a_model_that_has_collected_outputs_collects_them_on_replicas():
    model = llama()
    expected = model(IDS, output_hidden_states=True).hidden_states  # which leaves hooks with transformers' own state

    def body(_):
        return ps.inference_model(model, ps.Mesh([0, 1], ("data",)))(IDS, output_hidden_states=True).hidden_states

    assert_close(run(body, 2), [expected] * 2)


def qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 1], "rope_theta": 100.0}
    text = {**SIZES, "hidden_size": 18, "num_key_value_heads": 3, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 18, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    tokens = {"image_token_id": 33, "video_token_id": 34, "vision_start_token_id": 35, "vision_end_token_id": 36}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **tokens)
    return transformers.Qwen2VLForConditionalGeneration(config).double()


def test_local_batches_with_image_patches_on_one_replica_only():
    ids, labels = IDS[:3].clone(), LABELS[:3]
    ids[0, 1:3] = torch.tensor([35, 33])
    image = {"pixel_values": torch.randn(4, 12, dtype=torch.float64), "image_grid_thw": torch.tensor([[1, 2, 2]])}

    def inputs(rows, **more):
        return {"input_ids": ids[rows], "labels": labels[rows], "mm_token_type_ids": (ids[rows] == 33).int(), **more}

    (loss := (dense := qwen_vl())(**inputs(slice(3), **image)).loss).backward()

    def body(group):
        model, mesh = copy.deepcopy(dense), ps.Mesh([0, 1], ("data",))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh, batch="local")
        loss = step(**(inputs(slice(2, 3)) if group.rank else inputs(slice(2), **image)))
        return loss, [p.grad for p in model.parameters()]

    expected = loss.detach(), [p.grad for p in dense.parameters()]
    assert_close(run(body, 2), [expected] * 2, rtol=1.3e-6, atol=1e-5)  # float32's, in which it takes the loss


def test_positions_whose_rows_are_on_dim_1_are_refused_by_name():
    def body(_):
        model, mesh = qwen_vl(), ps.Mesh([0, 1], ("data",))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh)
        step(input_ids=IDS[:3], labels=LABELS[:3], position_ids=torch.arange(6).expand(3, 3, 6))

    with pytest.raises(ps.ShardError, match="cut from dim 0 of .*'position_ids': 3"):
        run(body, 2)

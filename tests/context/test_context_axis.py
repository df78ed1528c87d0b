"""Steps that split the sequence of a transformers model, against the dense model."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from harness import SLOW_GLOO, SLOW_SHM, run
from hf_models import tiny, transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import poptorch_shard as ps

NAMES, LENGTH = ("data", "context", "tensor"), 11
slow = pytest.mark.slow


def model_of(family="llama", kind=None, **options):
    torch.manual_seed(0)
    return tiny(family, kind, **{"num_hidden_layers": 2, **options}).double()


def padded(left=5):
    """The first row is padded on the right, so far that a replica has no label in it, and the second on the left."""
    ids = torch.randint(3, 37, (3, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[:1, 4:] = mask[1:2, :left] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)}


def plain(**more):
    ids = padded()["input_ids"]
    return {"input_ids": ids, "labels": ids, **more}


def placed(model, shape):
    mesh = ps.Mesh.from_shape(shape, NAMES)
    return ps.parallelize(model, mesh) if shape[2] > 1 else model, mesh


def step_of(model, shape=(1, 3, 1), **options):
    model, mesh = placed(model, shape)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    return ps.training_model(model, optimizer, mesh, context_axis="context", **options)


def check(make, inputs, shape=(1, 3, 1), backend="simulator", wrap=None, change=id, **options):
    """Two steps give the dense losses and weights. These models take norms and losses in float32."""
    dense, loss_fn, losses = make(), options.get("loss_fn", lambda out: getattr(out, "loss", out)), []
    change(dense)
    optimizer = torch.optim.SGD(dense.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := loss_fn(dense(**inputs))).backward()
        torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.3)
        optimizer.step()
        losses.append(loss.item())

    def replica(group):
        model, mesh = placed(make(), shape)
        change(model)
        if wrap is not None:
            wrap(model, mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        step = ps.training_model(model, optimizer, mesh, context_axis="context", max_grad_norm=0.3, **options)
        own = [step(**inputs).item() for _ in range(2)]
        ps.testing.assert_replicas_agree(model)
        return own, dict(ps.full_state_dict(model))

    results = run(replica, shape[0] * shape[1] * shape[2], backend=backend)
    assert_close([own for own, _ in results], [losses] * len(results), rtol=1e-6, atol=1e-6)
    assert_close(results[0][1], dict(dense.state_dict()), rtol=1e-6, atol=1e-6)


# In float64, eager attention makes NaN of padding on the left, in the dense model too.
@pytest.mark.parametrize(("inputs", "attention"), [(plain(), "sdpa"), (padded(), "sdpa"), (padded(left=0), "eager")])
def test_a_llama(inputs, attention):
    check(lambda: model_of(attn_implementation=attention), inputs)


@pytest.mark.parametrize("backend", [SLOW_SHM, SLOW_GLOO])
def test_in_processes(backend):
    check(model_of, padded(), backend=backend)


@pytest.mark.parametrize("shape", [(2, 2, 2), pytest.param((1, 2, 3), marks=slow), pytest.param((4, 2, 1), marks=slow)])
def test_with_the_other_axes_and_accumulation(shape):
    check(model_of, padded(), shape, accumulation_steps=2)


@pytest.mark.parametrize(
    ("heads", "key_heads", "replicas"), [(2, 1, 3), (6, 3, 2), pytest.param(8, 2, 4, marks=slow), (4, 2, 2)]
)
def test_any_numbers_of_heads(heads, key_heads, replicas):
    check(lambda: model_of(num_attention_heads=heads, num_key_value_heads=key_heads), padded(), (1, replicas, 1))


PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 0, 1], [*range(LENGTH)], [0, 0, *range(1, LENGTH - 1)]])
PREFIX = (torch.ones(LENGTH, LENGTH).tril().bool() | (torch.arange(LENGTH) < 5)).expand(3, 1, -1, -1)
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
CASES = {
    "packed": ("llama", {}, plain(position_ids=PACKED, use_cache=False)),
    "own positions": ("llama", {}, {**padded(), "position_ids": PACKED * 3}),
    "own mask": ("llama", {}, plain(attention_mask=PREFIX)),
    "shifted labels and a count": ("llama", {}, plain(shift_labels=padded()["labels"], num_items_in_batch=7)),
    "rope by length": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 5}, plain()),
    "one position each": ("llama", {}, {name: x[:, :3] for name, x in plain().items()}),
    "window": ("mistral", {"sliding_window": 3}, padded()),
    "learned positions": ("gpt2", {}, padded()),
    "capped": (
        "gemma2",
        {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "sliding_window": 8},
        padded(0),
    ),
    "alibi in a mask": ("falcon", {"alibi": True}, padded()),
    "auxiliary loss": ("mixtral", EXPERTS, padded()),
    "sinks": ("gpt_oss", {"num_key_value_heads": 2, "head_dim": 6, "num_local_experts": 4}, padded()),
}
QUICK = ("packed", "shifted labels and a count", "rope by length", "window", "capped", "auxiliary loss", "sinks")


def case(name):
    family, options, inputs = CASES[name]
    options = {**options, "experts_implementation": "eager"} if "num_local_experts" in options else options
    return lambda: model_of(family, **options), inputs


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in CASES])
def test_what_depends_on_positions(name):
    check(*case(name))


@slow
@pytest.mark.parametrize("name", CASES)
def test_the_same_beside_a_tensor_axis(name):
    check(*case(name), (1, 2, 3))


def test_a_loss_fn_sees_the_whole_output():
    def loss_fn(output):
        states = torch.stack(output.hidden_states)
        noise = [torch.randn(x.shape[-2:], generator=torch.Generator().manual_seed(2)) for x in (output.logits, states)]
        return (output.logits * noise[0]).mean() + (states * noise[1]).sin().mean()

    check(model_of, {"input_ids": padded()["input_ids"], "output_hidden_states": True}, (2, 2, 1), loss_fn=loss_fn)


class Preference(nn.Module):
    """Calls its model on two lengths, and has a weight that only whole work uses."""

    def __init__(self):
        super().__init__()
        self.model, self.score = model_of(), nn.Linear(37, 1).double()

    def forward(self, input_ids, attention_mask, labels):
        first, second = (self.score(self.model(input_ids[:, :n]).logits).squeeze(-1) for n in (LENGTH, 7))
        return F.softplus(first - second[:, -1:])[attention_mask.bool()].mean()


def test_a_wrapper_with_its_own_weights_and_loss_weight():
    check(Preference, padded(), (2, 2, 1), loss_weight=lambda attention_mask, **_: attention_mask.sum())


def test_local_batches_on_a_tensor_axis_of_one():
    dense = model_of()
    dense(**padded()).loss.backward()

    def replica(group):
        mesh = ps.Mesh.from_shape((2, 2, 1), NAMES)
        model = ps.parallelize(model_of(), mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        step = ps.training_model(model, optimizer, mesh, batch="local", context_axis="context")
        step(**{name: x.split([1, 2])[mesh["data"].rank] for name, x in padded().items()})
        return {name: p.grad for name, p in model.named_parameters()}

    assert_close(run(replica, 4), [{name: p.grad for name, p in dense.named_parameters()}] * 4, rtol=1e-6, atol=1e-6)


def test_a_head_that_reads_the_last_position():
    kind = transformers.AutoModelForSequenceClassification
    check(lambda: model_of(kind=kind), {**padded(), "labels": torch.tensor([0, 1, 1])})


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_two_lengths(reentrant):
    def make():
        wrapper = Preference().train()
        wrapper.model.activation_checkpointing_enable({"use_reentrant": reentrant})
        return wrapper

    check(make, padded())


@slow
def test_torchs_checkpoint_wrapper_around_the_layers():
    def make():
        wrapper = Preference()
        wrapper.model.config.use_cache, layers = False, wrapper.model.model.layers
        layers[0], layers[1] = map(checkpoint_wrapper, layers)
        return wrapper

    check(make, padded())


@pytest.mark.parametrize("shape", [(1, 3, 1), pytest.param((2, 2, 2), marks=slow)])
def test_lora(shape):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    check(lambda: peft.get_peft_model(model_of(), copy.deepcopy(config)), padded(), shape)


@slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="fully_shard on CPUs needs a recent torch")
@pytest.mark.parametrize(("shape", "axis"), [((2, 2, 1), "data"), ((2, 2, 1), "context"), ((1, 2, 2), "context")])
def test_fully_shard(shape, axis):
    def wrap(model, mesh):
        for module in (*model.model.layers, model):
            ps.fully_shard(module, mesh, axis=axis)

    check(model_of, padded(), shape, "gloo", wrap, accumulation_steps=2)


@slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="fully_shard on CPUs needs a recent torch")
def test_fully_shard_around_a_wrapper():
    check(Preference, padded(), (1, 2, 1), "gloo", lambda model, mesh: ps.fully_shard(model, mesh, axis="context"))


def test_dropout_has_own_masks_in_split_work_and_gives_the_gradient_of_its_loss():
    def noting(forward, dropped, x):  # a hook would make the layer run whole
        out = forward(x)
        dropped += [(out[:, :3] == 0).tolist()] if len(x) == 3 else []
        return out

    def replica(group):
        model, dropped = model_of("gpt2").train(), []
        model.activation_checkpointing_enable()
        for module in (model.transformer.drop, model.transformer.h[0].mlp.dropout):
            module.forward = functools.partial(noting, module.forward, dropped)
        mesh, weight = ps.Mesh.from_shape((3,), ("context",)), model.transformer.h[0].attn.c_attn.bias
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh, context_axis="context")
        losses = []
        for change in (0.0, 1e-3, -2e-3, 1e-3):
            torch.manual_seed(group.rank)
            weight.data[60] += change
            losses.append(step(**padded()).item())
        assert weight.grad[60].item() == pytest.approx((losses[1] - losses[2]) / 2e-3, abs=5e-4)
        assert abs(weight.grad[60]) > 1e-2
        return losses, *dropped[:2]

    losses, whole, split = zip(*run(replica, 3))
    assert losses[0] == losses[1] == losses[2]
    assert whole[0] == whole[1] and split[0] != split[1]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@slow
def test_autocast_with_a_replica_that_has_no_head(attention):
    def loss(group):
        model = model_of(num_attention_heads=2, attn_implementation=attention).float()
        with torch.autocast("cpu", torch.bfloat16):
            return (model(**padded()).loss if group is None else step_of(model)(**padded())).item()

    assert run(loss, 3) == pytest.approx([loss(None)] * 3, rel=2**-8)


@pytest.mark.parametrize("more", [{"output_hidden_states": True}, {"logits_to_keep": 4}, {"return_dict": False}])
def test_inference_gives_whole_outputs_and_leaves_the_model_as_it_was(more):
    inputs = {**padded(), **more, **({"labels": None} if "logits_to_keep" in more else {})}
    expected = model_of()(**inputs, use_cache=False)
    tokens = model_of().generate(inputs["input_ids"][2:], max_new_tokens=2)

    def replica(group):
        model, mesh = placed(model_of(), (2, 2, 1))
        before = [dict(vars(module)) for module in model.modules()]
        assert_close(ps.inference_model(model, mesh, context_axis="context")(**inputs), expected)
        changed = {name for module, old in zip(model.modules(), before) for name in vars(module).keys() - old.keys()}
        assert changed <= {"_poptorch_shard", "_output_capturing_hooks_installed"}
        if group.rank == 0:  # alone
            assert torch.equal(model.generate(inputs["input_ids"][2:], max_new_tokens=2), tokens)

    run(replica, 4)


@pytest.mark.parametrize("shape", [(1, 4, 1), (1, 4, 2)])
@slow
def test_a_replica_keeps_its_share_of_the_activations(shape):
    def saved_bytes(group, shape):
        model, sizes = model_of(num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=8, vocab_size=500), {}
        step, ids = step_of(model, shape), torch.arange(256).unsqueeze(0)
        weights = {ps.to_local(p).untyped_storage().data_ptr() for p in model.parameters()}

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            step(input_ids=ids, labels=ids)
        return sum(size for address, size in sizes.items() if address not in weights)

    whole = max(run(saved_bytes, shape[2], (1, 1, shape[2])))
    assert max(run(saved_bytes, 4 * shape[2], shape)) < 0.3 * whole


# What is refused.


def refused(words, make=model_of, inputs=None, shape=(1, 2, 1)):
    def replica(group):
        with pytest.raises(ps.ShardError, match=words):
            step_of(make(), shape)(**(inputs or padded()))

    ps.run_replicas(replica, shape[0] * shape[1] * shape[2])


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("bloom", {}, "BloomForCausalLM mixes positions by code of its own"),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2},
            "convolution in model.layers.0.conv",
        ),
        ("llama", {"output_attentions": True, "attn_implementation": "eager"}, "output_attentions"),
        ("llama", {"attn_implementation": "flex_attention"}, "'flex_attention' attention; call model.set_attn"),
    ],
)
def test_models_that_cannot_be_split(family, options, words):
    refused(words, lambda: model_of(family, **options))


class Changed(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change, self.gate = inner, change, nn.Parameter(torch.zeros(()))  # which starts closed

    def forward(self, x):
        return self.inner(x) + self.gate * self.change(x)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.roll(1, 1), "layers.1 mixes positions .* with add in model.layers.1.mlp"),
        (lambda x: 0 * x.mean(1, keepdim=True), "with mean in model.layers.1.mlp"),
        (lambda x: (x > 0).cumsum(1), "with cumsum in model.layers.1.mlp"),
        (lambda x: torch.arange(x.shape[1])[:, None] // 8192 * x, "layers.1 counts positions from the length"),
        (lambda x: torch.linspace(0, 1, 64)[: x.shape[1], None], "layers.1 depends on the length"),
        (lambda x: x / x.shape[1], "layers.1 depends on the length"),
        (lambda x: torch.from_numpy(x.numpy().mean(1, keepdims=True)), "layers.1 depends on .* other positions"),
        (lambda x: x * (torch.rand(len(x), 1, 1) < 0.9), "layers.1 draws one random number for all positions"),
    ],
)
@pytest.mark.parametrize("shape", [(1, 2, 1), pytest.param((1, 2, 2), marks=slow)])
def test_a_layer_that_depends_on_other_positions_is_named_whatever_its_weights(change, words, shape):
    def replica(group):
        model, mesh = placed(model_of(), shape)
        model.model.layers[1].mlp = Changed(model.model.layers[1].mlp, change)
        with pytest.raises(ps.ShardError, match=words):
            ps.inference_model(model, mesh, context_axis="context")(**padded())

    ps.run_replicas(replica, 2 * shape[2])


def test_a_layer_is_tried_in_the_mode_that_runs():
    def replica(group):
        model, dense = model_of(), model_of()
        for mlp in (each.model.layers[0].mlp for each in (model, dense)):
            mlp.forward = lambda x, mlp=mlp: x - x.mean(1, keepdim=True) if mlp.training else x
        step = step_of(model.eval())
        assert_close(step(**padded()), dense.eval()(**padded()).loss, rtol=1e-6, atol=1e-6)
        model.train()
        with pytest.raises(ps.ShardError, match="with mean in model.layers.0.mlp"):
            step(**padded())

    ps.run_replicas(replica, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@slow
def test_weights_that_are_too_large_for_a_trial_neither_hide_nor_feign_a_difference(dtype):
    def make(change):
        model = model_of(intermediate_size=3000).to(dtype)
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x: type(mlp).forward(mlp, change(x))
        return model

    refused("layers.0 depends on the length", lambda: make(lambda x: x * x.shape[1]))
    losses = run(lambda group: step_of(make(lambda x: x))(**padded()).item(), 3)
    assert losses == pytest.approx([make(lambda x: x)(**padded()).loss.item()] * 3, rel=8 * torch.finfo(dtype).eps)


def test_a_rope_that_follows_the_length_inside_a_layer_is_named():
    def make():
        model = model_of(rope_parameters={**DYNAMIC, "factor": 2.0})
        attention = model.model.layers[1].self_attn
        attention.rope = copy.deepcopy(model.model.rotary_emb)

        def forward(**inputs):
            inputs["position_embeddings"] = attention.rope(inputs["hidden_states"], inputs["position_ids"])
            return type(attention).forward(attention, **inputs)

        attention.forward = forward
        return model

    refused("layers.1 combines the position_ids or tokens of several positions, with max", make)


@slow
def test_a_norm_that_also_runs_before_the_layers():
    check(lambda: model_of("nanochat", num_key_value_heads=2), padded())


def test_code_between_the_layers_gets_whole_tensors():
    def make():
        model = model_of()
        model.model.layers[0].register_forward_hook(lambda _, __, x: x + x.roll(1, 1))
        return model

    check(make, padded())


def test_so_does_code_that_only_other_inputs_reach():
    class Decoder(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask=None, extra=None, **options):
            if extra is None:
                return super().forward(input_ids, attention_mask, **options)
            with self.layers[0].register_forward_hook(lambda _, __, x: x + x.roll(1, 1) * extra):
                return super().forward(input_ids, attention_mask, **options)

    def make():
        model = model_of()
        model.model.__class__ = Decoder
        return model

    check(make, {**padded(), "extra": torch.tensor(0.5)})


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model_of()

    def forward(self, input_ids, **_):
        return self.model.model.norm(self.model.model.embed_tokens(input_ids)).sum()


@slow
def test_calls_that_cannot_be_split():
    refused("use_cache asks for a cache", inputs=plain(use_cache=True))
    refused("cache asks for a cache", inputs=plain(cache=transformers.DynamicCache()))
    refused("1 positions are too few for 2 replicas", inputs={name: x[:, :1] for name, x in plain().items()})
    refused(r"labels have shape \(3, 5\), for 3 rows of 11", inputs=plain(labels=plain()["labels"][:, :5]))
    refused("model.norm is called from outside its model", Direct)
    dropping = {"layerdrop": 0.5, "num_hidden_layers": 5, "ffn_dim": 8, "word_embed_proj_dim": 24}
    refused("set any layerdrop to 0", lambda: model_of("opt", **dropping).train())
    crossing = plain(encoder_hidden_states=torch.zeros(3, 5, 24).double())
    refused(
        r"h.0 gets an argument \w+ of shape \(3, 5, 24\)", lambda: model_of("gpt2", add_cross_attention=True), crossing
    )
    refused("holds no transformers model", lambda: nn.Linear(2, 2))
    refused("the model is compiled", lambda: torch.compile(model_of(), backend="eager"))


def test_axes_and_batches_that_do_not_fit():
    def replica(group):
        model, mesh = model_of(), ps.Mesh.from_shape((1, 2), ("data", "context"))
        with pytest.raises(ps.ShardError, match="'sequence'"):
            ps.inference_model(model, mesh, context_axis="sequence")
        with pytest.raises(ps.ShardError, match="is also the data axis"):
            ps.inference_model(model, mesh, context_axis="data")
        with pytest.raises(ps.ReplicaMismatchError, match="all pass the same, whole sequences"):
            ps.inference_model(model, mesh, context_axis="context")(padded()["input_ids"][group.rank :])
        with pytest.raises(ps.ShardError, match="sharded over the context axis"):
            ps.inference_model(ps.parallelize(model, mesh, axis="context"), mesh, context_axis="context")

    ps.run_replicas(replica, 2)

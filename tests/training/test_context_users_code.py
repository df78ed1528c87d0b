"""A context axis with hooks, wrappers and adapters of the user's: exact, or refused by name."""

import warnings

import pytest
import torch
from harness import run
from test_context_axis import check, model_of, padded, placed, plain, refused, step_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps

CLOSE = {"rtol": 1e-6, "atol": 1e-6}  # these models take norms and losses in float32


def inference_of(model, shape=(1, 3, 1)):
    return ps.inference_model(*placed(model, shape), context_axis="context")


class Wrapper(nn.Module):
    def __init__(self, call, **options):
        super().__init__()
        self.model, self.call = model_of(use_cache=False, **options), call

    def forward(self, **inputs):
        return self.call(self, inputs)


def centred(_, __, x):
    return x - x.mean(1, keepdim=True)


@pytest.mark.parametrize("variant", ["alora_invocation_tokens", "velora_config", "monteclora_config"])
def test_adapters_that_depend_on_positions_are_named(variant):
    peft = pytest.importorskip("peft")
    kinds = {"velora_config": "VeloraConfig", "monteclora_config": "MontecloraConfig"}
    if variant not in peft.LoraConfig.__dataclass_fields__:
        pytest.skip("this peft is too old")

    def make():
        value = getattr(peft, kinds[variant])() if variant in kinds else [5]
        return peft.get_peft_model(model_of(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **{variant: value}))

    refused(f"the adapter 'default' is .*leave out its {variant}", make)


@pytest.mark.parametrize("shape", [(1, 3, 1), pytest.param((2, 2, 2), marks=pytest.mark.slow)])
def test_a_model_that_changes_is_tried_again(shape):
    def replica(group):
        model, dense, seen = model_of(), model_of(), []
        step = inference_of(model, shape)

        def compare():
            assert_close(step(**padded()).loss, dense(**padded()).loss, **CLOSE)

        compare()
        for path in ("model.layers.0", "model.norm"):
            ours, theirs = (each.get_submodule(path).register_forward_hook(centred) for each in (model, dense))
            with ours, theirs:
                compare()
        hook = model.model.layers[0].mlp.register_forward_hook(centred)
        with hook, pytest.raises(ps.ShardError, match="layers.0.mlp, a LlamaMLP, mixes positions"):
            step(**padded())
        for each in (model, dense):
            del each.model.layers[1]
        compare()
        if group.rank == 1:  # a hook that only one replica has, and that needs all positions
            model.model.layers[0].register_forward_hook(lambda _, __, x: seen.append(x[:, -1].shape))
        compare()
        seen.clear()
        step(**padded(), output_hidden_states=True), step(**padded())
        assert len(seen) == 2 * (group.rank == 1)  # no more trials

    ps.run_replicas(replica, shape[0] * shape[1] * shape[2])


def test_a_layer_that_is_replaced():
    def replica(group):
        step = inference_of(model := model_of())
        before = step(**padded()).loss
        model.model.layers[1] = layer = model_of().model.layers[1]
        layer.mlp.down_proj.weight.data *= 20
        assert_close(step(**padded()).loss, after := model(**padded()).loss, **CLOSE)
        assert abs(before - after) > 1e-3

    run(replica, 3)


def test_a_hook_for_one_call_is_named():
    def call(self, inputs):
        with self.model.model.layers[0].register_forward_hook(centred):
            return self.model(**inputs).loss

    refused("model.layers.0 has a hook that was added during the step", lambda: Wrapper(call))


class Steered(nn.Module):
    def __init__(self, layer, change):
        super().__init__()
        self.layer, self.change = layer, change

    def forward(self, *args, **kwargs):
        x = self.layer(*args, **kwargs).clone()
        changed = self.change(x)
        return changed if getattr(changed, "shape", None) == x.shape else x


def steered(change):
    model = model_of()
    model.model.layers[0] = Steered(model.model.layers[0], change)
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, -1].add_(0),
        lambda x: x.__setitem__((slice(None), 0), 0),
        lambda x: x.view(-1, x.shape[-1])[-1].mul_(2),
        lambda x: x + x[:, :1].clone(),
        lambda x: x + x.select(1, 0).unsqueeze(1),
        lambda x: x.narrow(1, 0, 2).zero_(),
        lambda x: x.index_fill(1, torch.tensor([0]), 1.0),
        lambda x: x[:, torch.arange(x.shape[1]) < 2] * 2,
        lambda x: torch.cat([part * n for n, part in enumerate(x.tensor_split([1], 1))], 1),
    ],
)
def test_a_layer_that_picks_a_position_is_named(change):
    refused("model.layers.0 picks positions by their place", lambda: steered(change))


def test_a_layer_may_pick_features_and_keep_positions():
    check(lambda: steered(lambda x: (x[..., :3].mul_(2), x[:, -1].detach().clone())), padded())


@pytest.mark.parametrize("shape", [(1, 3, 1), (2, 2, 1)])
def test_the_gradient_of_an_argument(shape):
    dense, inputs = model_of(), padded()
    embedded = dense.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
    dense(inputs_embeds=embedded, **inputs).loss.backward()

    def replica(group):
        step_of(model_of(), shape)(inputs_embeds=(own := embedded.detach().requires_grad_()), **inputs)
        return own.grad

    results = run(replica, shape[0] * shape[1])
    assert_close(results, [embedded.grad] * len(results), **CLOSE)


@pytest.mark.parametrize("is_penalty", [False, True])
def test_a_wrapper_that_takes_a_gradient(is_penalty):
    def call(self, inputs):
        embedded = self.model.get_input_embeddings()(inputs["input_ids"])
        loss = self.model(inputs_embeds=embedded, labels=inputs["labels"]).loss
        (grad,) = torch.autograd.grad(loss, embedded, create_graph=is_penalty, retain_graph=True)
        if is_penalty:
            return loss + grad.norm()
        return self.model(inputs_embeds=embedded + 0.1 * grad, labels=inputs["labels"]).loss

    check(lambda: Wrapper(call, attn_implementation="eager"), plain())


def probe(path, use):
    wrapper = Wrapper(lambda self, inputs: self.model(**inputs).loss + use(self.kept[:, -1].square().mean()))
    wrapper.model.get_submodule(path).register_forward_hook(lambda _, __, x: setattr(wrapper, "kept", x))
    return wrapper


@pytest.mark.parametrize("path", ["model.layers.0", "model.layers.1.mlp"])
def test_a_loss_from_a_stored_output_is_refused(path):
    refused("the loss reads one replica's positions.*output_hidden_states", lambda: probe(path, lambda x: 0 * x))
    refused("the loss has the magnitude.*output_hidden_states", lambda: probe(path, lambda x: 1e4 * x.detach()))

    def replica(group):
        step = inference_of(probe(path, lambda x: 1e4 * x))
        for _ in range(5):
            with pytest.raises(ps.ShardError, match="output has the magnitude"):
                step(**padded())

    ps.run_replicas(replica, 3)


def test_a_stored_output_that_is_whole_may_be_used():
    check(lambda: probe("model.norm", lambda x: x), padded())


def test_a_hook_that_starts_after_the_next_call_sees_no_trial():
    def replica(group):
        model, seen = model_of(), []
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: seen.append(x))
        step = inference_of(model)
        step(**padded())
        seen.clear()
        step(**padded())
        (own,) = seen
        return own

    dense, whole = model_of(), []
    dense.model.layers[0].mlp.register_forward_hook(lambda _, __, x: whole.append(x))
    dense(**padded())
    assert_close(torch.cat(run(replica, 3), 1), whole[0], **CLOSE)


@pytest.mark.parametrize("shape", [(1, 3, 1), (2, 2, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
@pytest.mark.parametrize("more", [{}, {"return_dict": False}])
def test_a_wrapper_that_returns_the_loss_gathers_no_logits(shape, more):
    def make():
        return Wrapper(lambda self, inputs: self.model(**inputs, **more)[0], vocab_size=500)

    def replica(group):
        step = inference_of(make(), shape)
        step(**padded())
        with ps.collectives.record() as calls:
            loss = step(**padded())
        return loss, max(call.bytes for call in calls)

    losses, sizes = zip(*run(replica, shape[0] * shape[1] * shape[2]))
    assert_close(list(losses), [make()(**padded()).detach()] * len(losses), **CLOSE)
    assert shape[2] > 1 or max(sizes) < 4 * 500 * 8  # less than the logits of one replica's part of a row


def test_a_wrapper_that_reads_returns_or_keeps_logits_gets_them_all():
    def call(self, inputs):
        read, returned, self.kept = (self.model(**inputs).logits for _ in range(3))
        return read.gather(2, inputs["input_ids"].unsqueeze(2)), returned

    def replica(group):
        model, dense = Wrapper(call), Wrapper(call)
        output = inference_of(model)(**padded())
        assert type(output[1]) is torch.Tensor
        assert_close([output, model.kept + 0], [dense(**padded()), dense.kept], **CLOSE)

    run(replica, 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_whole_model(reentrant):
    def call(self, inputs):
        def loss_of(embedded):
            return self.model(inputs_embeds=embedded, labels=inputs["labels"]).loss

        return checkpoint(loss_of, self.model.get_input_embeddings()(inputs["input_ids"]), use_reentrant=reentrant)

    check(lambda: Wrapper(call), plain())


def test_a_bad_label_raises_alike_on_all():
    labels = plain()["labels"].index_fill(1, torch.tensor([10]), 99)
    refused("the label 99 is outside the vocabulary of 37", inputs=plain(labels=labels), shape=(1, 3, 1))


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError("x"), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_in_the_trial_is_no_refusal(error):
    def fail(*_):
        raise error

    def replica(group):
        step = inference_of(model := model_of())
        with model.model.layers[1].register_forward_hook(fail), pytest.raises(RuntimeError) as caught:
            step(**padded())
        assert caught.value is error
        assert_close(step(**padded()).loss, model(**padded()).loss, **CLOSE)

    ps.run_replicas(replica, 3)


def test_a_forgotten_context_axis_warns():
    def replica(group):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "context"))
        ps.inference_model(nn.Linear(2, 2), mesh)  # which may use the axis by itself
        ps.inference_model(model_of(), mesh, context_axis="context")
        ps.inference_model(model_of(), mesh)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ps.run_replicas(replica, 4)
    assert sum('pass context_axis="context"' in str(each.message) for each in caught) == 4


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="fully_shard on CPUs needs a recent torch")
def test_fully_shard_over_both_axes_is_offered_either():
    def replica(group):
        from torch.distributed.fsdp import fully_shard

        mesh = ps.Mesh.from_shape((2, 2), ("data", "context"))
        model = fully_shard(model_of(), mesh=mesh.to_device_mesh())
        with pytest.raises(ps.ShardError, match='axis="data" or axis="context"'):
            ps.inference_model(model, mesh, context_axis="context")

    run(replica, 4, backend="gloo")

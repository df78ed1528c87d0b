"""A context axis with hooks, wrappers and adapters of the user's: exact, or refused by name."""

import collections
import threading
import warnings

import pytest
import torch
from harness import run
from test_context_axis import check, model_of, padded, placed, plain, refused, step_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps

pytestmark = pytest.mark.filterwarnings("ignore:context_axis saves no")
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
        for path in ("model.layers.0", "model.norm", "model.layers.0.mlp"):
            ours, theirs = (each.get_submodule(path).register_forward_hook(centred) for each in (model, dense))
            with ours, theirs:
                compare()
        for each in (model, dense):
            del each.model.layers[1]
        compare()
        if group.rank == 1:  # a hook that only one replica has, and that needs all positions
            model.model.layers[0].register_forward_hook(lambda _, __, x: seen.append(x[:, -1].shape))
        compare()
        assert len(seen) == (group.rank == 1)

    ps.run_replicas(replica, shape[0] * shape[1] * shape[2])


@pytest.mark.slow
def test_prompt_tuning_is_served_and_prefix_tuning_and_lily_are_named():
    peft = pytest.importorskip("peft")

    def adapted(kind, **options):
        return lambda: peft.get_peft_model(model_of(), kind(task_type="CAUSAL_LM", **options))

    check(adapted(peft.PromptTuningConfig, num_virtual_tokens=2), padded())
    refused("is given a cache of earlier positions", adapted(peft.PrefixTuningConfig, num_virtual_tokens=2))
    refused("mixes positions .* in model.layers.0", adapted(peft.LilyConfig, r=2, target_modules=["q_proj"]))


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
        lambda x: x[:, -1].add_(0.01),
        lambda x: x.__setitem__((slice(None), 0), 0),
        lambda x: x.view(-1, x.shape[-1])[-1].mul_(2),
        lambda x: x + x[:, :1].clone(),
        lambda x: x + x.select(1, 0).unsqueeze(1),
        lambda x: x.narrow(1, 0, 2).zero_(),
        lambda x: x.index_fill(1, torch.tensor([0]), 1.0),
        lambda x: x.index_put((torch.tensor(0), torch.arange(x.shape[1]) < 2), x.new_zeros(())),
        lambda x: torch.cat([part * n for n, part in enumerate(x.tensor_split([1], 1))], 1),
    ],
)
@pytest.mark.slow
def test_a_layer_that_picks_a_position_is_named(change):
    refused("model.layers.0 (depends on .* a position's place|mixes positions)", lambda: steered(change))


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
@pytest.mark.slow
def test_a_wrapper_that_takes_a_gradient(is_penalty):
    def call(self, inputs):
        embedded = self.model.get_input_embeddings()(inputs["input_ids"])
        loss = self.model(inputs_embeds=embedded, labels=inputs["labels"]).loss
        (grad,) = torch.autograd.grad(loss, embedded, create_graph=is_penalty, retain_graph=True)
        if is_penalty:
            return loss + grad.norm()
        return self.model(inputs_embeds=embedded + 0.1 * grad, labels=inputs["labels"]).loss

    check(lambda: Wrapper(call, attn_implementation="eager"), plain())


def probe(path, by_hook):
    wrapper = Wrapper(lambda self, inputs: self.model(**inputs).loss + self.kept[:, -1].square().mean())
    module = wrapper.model.get_submodule(path)

    def forward(*args, **kwargs):
        wrapper.kept = type(module).forward(module, *args, **kwargs)
        return wrapper.kept

    if by_hook:
        module.register_forward_hook(lambda _, __, x: setattr(wrapper, "kept", x))
    else:
        module.forward = forward
    return wrapper


@pytest.mark.parametrize("by_hook", [True, False])
@pytest.mark.parametrize(
    "path", ["model.layers.0", "model.layers.1.mlp", pytest.param("model.norm", marks=pytest.mark.slow)]
)
def test_a_loss_from_a_stored_output(path, by_hook):
    check(lambda: probe(path, by_hook), padded())


@pytest.mark.parametrize("shape", [(1, 3, 1), pytest.param((1, 2, 2), marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", ["model.layers.0.mlp", "model.layers.1.mlp.up_proj", "lm_head"])
def test_a_hook_may_mix_positions(path, shape):
    check(model_of, padded(), shape, change=lambda model: model.get_submodule(path).register_forward_hook(centred))


@pytest.mark.slow
def test_a_number_that_a_layer_keeps():
    def kept(call):
        mlp = (model := model_of()).model.layers[0].mlp
        mlp.forward = lambda x: setattr(mlp, "largest", x.max().item()) or x
        call(model)(**padded())
        return mlp.largest

    assert run(lambda group: kept(inference_of), 3) == pytest.approx([kept(lambda model: model)] * 3)


def seen_by_hooks(model, call, paths):
    seen = []
    for module in map(model.get_submodule, paths):
        module.register_forward_hook(lambda _, args, x: seen.append([args[0].detach(), x.detach()]))
        module.register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0]))
    call(**padded())
    return seen


@pytest.mark.parametrize(
    "paths", [["model.embed_tokens", "model.layers.1"], ["model.layers.0.mlp"], ["model.norm", "lm_head"]]
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooks_see_dense_values_and_gradients_and_no_trial(paths):
    def replica(group):
        return seen_by_hooks(model := model_of(), step_of(model), paths)

    expected = seen_by_hooks(dense := model_of(), lambda **inputs: dense(**inputs).loss.backward(), paths)
    assert_close(run(replica, 3), [expected] * 3, **CLOSE)


def test_so_does_a_hook_on_all_modules():
    seen = collections.defaultdict(list)

    def note(module, _, x):
        seen[threading.get_ident()] += [x.detach()] if isinstance(module, (nn.Linear, nn.Embedding)) else []

    with nn.modules.module.register_module_forward_hook(note):
        model_of()(**padded())
        ps.run_replicas(lambda group: step_of(model_of())(**padded()), 3)
    dense, *others = seen.values()
    assert_close(others, [dense] * 3, **CLOSE)


def test_a_hook_that_clamps_a_gradient():
    def make():
        model = model_of()
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: grad.clamp(-1e-4, 1e-4))
        return model

    check(make, padded())


@pytest.mark.slow
def test_layers_that_share_keys_run_whole_together():
    def make():
        model = model_of(
            "gemma4_text",
            num_hidden_layers=4,
            num_kv_shared_layers=2,
            layer_types=["sliding_attention", "full_attention"] * 2,
            vocab_size_per_layer_input=37,
            hidden_size_per_layer_input=4,
            num_key_value_heads=2,
            head_dim=8,
            global_head_dim=8,
        )
        model.model.layers[0].mlp.register_forward_hook(centred)
        return model

    check(make, padded())


def test_only_a_layer_with_a_hook_inside_runs_whole_and_is_named():
    def replica(group):
        model = model_of(num_hidden_layers=3)
        for path in ("model.layers.0", "model.layers.1.mlp"):
            model.get_submodule(path).register_forward_hook(centred)
        step = inference_of(model)
        with ps.collectives.record() as calls:
            step(**padded()), step(**padded())
        return sum(call.op == "all_to_all" for call in calls)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ps.run_replicas(replica, 3) == [2 * 2 * 4] * 3
    assert sum("saves no memory or time in model.layers.1:" in str(each.message) for each in caught) == 3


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
@pytest.mark.slow
def test_a_checkpoint_around_the_whole_model(reentrant):
    def call(self, inputs):
        def loss_of(embedded):
            return self.model(inputs_embeds=embedded, labels=inputs["labels"]).loss

        return checkpoint(loss_of, self.model.get_input_embeddings()(inputs["input_ids"]), use_reentrant=reentrant)

    check(lambda: Wrapper(call), plain())


def test_a_bad_label_raises_alike_on_all():
    labels = plain()["labels"].index_fill(1, torch.tensor([10]), 99)
    refused("the label 99 is outside the vocabulary of 37", inputs=plain(labels=labels), shape=(1, 3, 1))


def test_running_out_of_memory_in_the_trial_is_no_refusal():
    def fail(*_, **__):
        raise torch.cuda.OutOfMemoryError

    def replica(group):
        step = inference_of(model := model_of())
        model.model.layers[1].forward = fail
        with pytest.raises(torch.cuda.OutOfMemoryError):
            step(**padded())
        del model.model.layers[1].forward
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

"""State dicts say whose shards they hold: a replica takes its own or a dense one, and refuses another's."""

import copy
import io
import json
import pickle

import pytest
import torch
from harness import python, run
from mixed_model import Conv1D, dense, inputs, sharded, stepped
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

HAS_ASSIGN = torch.__version__ >= "2.1"


def reloaded(state, weights_only=True):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=weights_only, map_location="cpu")


def mapped(fn):
    return lambda state: {key: fn(value) for key, value in state.items()}


def doubled_and_halved_in_place(state):
    state = reloaded(state)
    state.update(mapped(lambda x: x * 2 / 2)(state))  # only the dict's own labels are left
    return state


def first_release(state):
    return mapped(ps.to_local)(state)


def pair(seed=0):
    """Even shards, so that no shape gives a mix-up away."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 4), nn.Linear(4, 5))


def split_pair(seed=0, mesh=None):
    return ps.parallelize(pair(seed), mesh or ps.Mesh([0, 1]), {"1": ps.nn.Column(), "2": ps.nn.Row()})


WAYS = {
    "file": reloaded,
    "deepcopy": copy.deepcopy,
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "dict of a file": lambda state: dict(reloaded(state)),
    "cpu": mapped(lambda x: x.cpu()),
    "copies, then a file": lambda state: reloaded(mapped(lambda x: x.detach().clone().contiguous().data)(state)),
    "casts": mapped(lambda x: x.double().to(torch.float32, copy=True)),
    "arithmetic in place": doubled_and_halved_in_place,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))
@pytest.mark.parametrize("strict", [True, False])
def test_only_the_replica_that_saved_a_dict_takes_it(way, strict):
    saved = run(lambda _: way(split_pair().state_dict()), 2)[0]

    def body(group):
        model = split_pair(seed=1)
        if group.rank:
            with pytest.raises(ps.ShardError, match=r"1.weight .* position 0 of 2 .* position 1 of 2 .* ps\.save"):
                model.load_state_dict(saved, strict)
        model.load_state_dict(way(split_pair().state_dict()), strict)
        return ps.full_state_dict(model)

    assert_close(run(body, 2), [pair().state_dict()] * 2, rtol=0, atol=0)


def test_a_refused_dict_changes_nothing_and_other_counts_are_refused():
    def body(_):
        model = sharded(1)
        for saved in others:
            with pytest.raises(ps.ShardError, match="position . of 3 .* position . of 2"):
                model.load_state_dict(saved)
        return ps.full_state_dict(model)

    others = run(lambda _: reloaded(sharded().state_dict()), 3)
    assert_close(run(body, 2), [dense(1).state_dict()] * 2, rtol=0, atol=0)


def test_parts_wrappers_copies_and_layers_built_by_hand():
    def makers(group):
        own = nn.LayerNorm(4)
        ps.nn.shard_parameter(own, "bias", group, ps.Shard(0))
        models = [own, ps.nn.VocabParallelEmbedding(4, 3, replication_factor=group), split_pair()[2], split_pair()[1:]]
        return [*models, nn.Sequential(split_pair()), copy.deepcopy(own), pickle.loads(pickle.dumps(split_pair()))]

    def save(group):
        stripped = {key[2:]: value for key, value in nn.Sequential(split_pair()).state_dict().items()}
        states = [
            reloaded(model.state_dict(keep_vars=keep), not keep) for keep in (False, True) for model in makers(group)
        ]
        return [*states, reloaded(stripped)]

    def load(group):
        for model, own, other in zip(makers(group) * 2 + [split_pair()], saved[group.rank], saved[1 - group.rank]):
            model.load_state_dict(own)
            with pytest.raises(ps.ShardError, match=f"position {1 - group.rank} of 2"):
                model.load_state_dict(other)

    saved = run(save, 2)
    run(load, 2)


def test_data_replicas_take_each_others_dicts():
    def model(seed):
        return split_pair(seed, ps.Mesh([[3, 0], [1, 2]], ("data", "tensor")))

    def load(group):
        mine = model(1)
        mine.load_state_dict(saved[{3: 1, 1: 3, 0: 2, 2: 0}[group.rank]])
        with pytest.raises(ps.ShardError, match="position"):
            mine.load_state_dict(saved[3 - group.rank])
        return ps.full_state_dict(mine)

    saved = [reloaded(each.state_dict()) for each in run(lambda _: model(0), 4)]  # with no replicas running
    assert_close(run(load, 4), [pair().state_dict()] * 4, rtol=0, atol=0)


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("assign", [False, True][: 1 + HAS_ASSIGN])
def test_dense_dicts_are_cut_and_plain_shards_need_the_call_for_them(replicas, assign):
    def body(_):
        results = []
        for state in (dense().state_dict(), alone, sharded().state_dict(), first_release(sharded().state_dict())):
            model = sharded(1)
            if len(results) == 3:
                ps.load_local_state_dict(model, state)
            else:
                model.load_state_dict(state, **({"assign": True} if assign else {}))
            assert type(model.head.weight) is ps.SplitTensor and type(model.norm.weight) is nn.Parameter
            results.append((model(inputs()), ps.full_state_dict(model)))
        part = sharded(1).square
        part.load_state_dict(dense().square.state_dict())
        assert_close(ps.full_state_dict(part), dense().square.state_dict())
        return results

    (alone,) = run(lambda _: reloaded(sharded().state_dict()), 1)
    assert_close(run(body, replicas), [[(dense()(inputs()), dense().state_dict())] * 4] * replicas)


def test_a_lone_square_transposed_weight():
    def body(group):
        original = Conv1D(4, 4)
        layer = ps.nn.ColumnParallelLinear.from_dense(original, replication_factor=group)
        for state in (layer.state_dict(), reloaded(layer.state_dict())):
            (other := Conv1D(4, 4)).load_state_dict(state)
            assert_close(other.state_dict(), original.state_dict())
        layer.load_state_dict(original.state_dict())
        ps.load_local_state_dict(layer, first_release(layer.state_dict()))
        assert_close(ps.full_state_dict(layer), original.state_dict())

    run(body, 1)


def test_a_dense_model_takes_the_dict_while_its_replicas_run_and_never_a_shard():
    def body(_):
        (model := pair(1)).load_state_dict(split_pair().state_dict())
        return model.state_dict()

    assert_close(run(body, 2), [pair().state_dict()] * 2)
    (model := pair(1)).load_state_dict(run(lambda _: split_pair(0, ps.Mesh([0])).state_dict(), 1)[0])
    assert_close(model.state_dict(), pair().state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(run(lambda _: reloaded(split_pair().state_dict()), 2)[0], strict=False)
    with pytest.raises(RuntimeError, match="its replicas are not running.*ps.full_state_dict"):
        model.load_state_dict(run(lambda _: split_pair().state_dict(), 2)[0], strict=False)


def test_a_model_takes_the_dict_of_one_with_another_plan():
    def body(_):
        model = ps.parallelize(pair(1), ps.Mesh([0, 1]), {"1": ps.nn.Row(input_is_sharded=False)})
        model.load_state_dict(split_pair().state_dict())
        return ps.full_state_dict(model)

    assert_close(run(body, 2), [pair().state_dict()] * 2)


def test_an_ipu_mesh_takes_dense_dicts_and_its_own_and_gives_them_to_any_count():
    model = sharded(1, ps.Mesh([0, 1, 2], device_type="ipu"))
    other = sharded(0, ps.Mesh([0, 1, 2], device_type="ipu"))
    ps.load_local_state_dict(model, first_release(other.state_dict()))
    assert_close(ps.full_state_dict(model), dense().state_dict(), rtol=0, atol=0)
    for state in (dense(2).state_dict(), other.state_dict(), dense(2).state_dict(), reloaded(other.state_dict())):
        model.load_state_dict(state)
        assert_close(ps.full_state_dict(model), dict(state), rtol=0, atol=0)
    assert_close(ps.full_state_dict(model), dense().state_dict(), rtol=0, atol=0)

    def body(_):
        other = sharded(2)
        other.load_state_dict(stacked)
        return other(inputs())

    stacked = reloaded(model.state_dict())
    assert_close(run(body, 2), [dense()(inputs())] * 2)


def test_values_are_tensors_that_share_the_parameters_memory(tmp_path):
    def body(group):
        model = split_pair()
        value = model.state_dict()["1.weight"]
        assert value.shape == (4, 3) and not value.requires_grad and "1.weight" in repr(value)
        assert model.state_dict(keep_vars=True)["1.weight"] is model[1].weight
        assert type(value + 1) is type(nn.Parameter(value)) is ps.SplitTensor
        copy.deepcopy(value).zero_()
        assert model[1].weight.all()
        value.fill_(7)
        assert model[1].weight.eq(7).all() and value.numpy().sum() == 84
        assert_close(torch.func.functional_call(model, model.state_dict(), torch.ones(3)), model(torch.ones(3)))
        with pytest.raises(ps.ShardError, match=r"1.weight is split over replicas.*ps\.save"):
            save_file(model.state_dict(), tmp_path / f"{group.rank}")
        save_file(first_release(model.state_dict()), tmp_path / f"{group.rank}")
        ps.load_local_state_dict(other := split_pair(1), load_file(tmp_path / f"{group.rank}"))
        assert_close(ps.full_state_dict(other), ps.full_state_dict(model))

    run(body, 2)


@pytest.mark.slow
def test_compiled_code_takes_the_values():
    value = run(lambda _: split_pair(), 2)[1].state_dict()["1.weight"]
    doubled = torch.compile(lambda x: x.clone() * 2, backend="aot_eager")(value)
    assert_close(doubled.to_local(), pair()[1].weight[2:] * 2)


def test_the_label_in_a_file():
    """Users' files hold this, so later releases must read it."""
    text = '{"shape": [4, 3], "dim": 0, "sections": [[2, 2]], "transposed": false, "position": 1, "elementwise": true}'
    value = run(lambda _: reloaded(split_pair().state_dict())["1.weight"], 2)[1]
    assert type(value) is torch.Tensor and json.loads(value.poptorch_shard) == json.loads(text)


@pytest.mark.slow
def test_a_file_opens_without_the_package(tmp_path):
    torch.save(run(lambda _: split_pair().state_dict(), 2)[0], tmp_path / "file")
    script = "import sys, torch; state = torch.load('file', weights_only=True); print('poptorch_shard' in sys.modules)"
    assert python("-c", script, cwd=tmp_path).stdout == "False\n"


@pytest.mark.parametrize("replicas", [1, 3])
def test_an_optimizers_dict_is_checked_and_cut_too(replicas):
    def save(_):
        model = sharded()
        return reloaded(stepped(model).state_dict())

    def load(group):
        results = []
        for state in (saved[group.rank], stepped(dense()).state_dict()):
            model = copy.deepcopy(sharded())
            optimizer = torch.optim.Adam(model.parameters())
            if replicas > 1:
                with pytest.raises(ps.ShardError, match=r"exp_avg of embed.weight .* position .* ps\.save"):
                    optimizer.load_state_dict(saved[group.rank - 1])
            optimizer.load_state_dict(state)
            stepped(model, optimizer).state_dict()
            assert type(optimizer.state[model.fused.weight]["exp_avg"]) is ps.SplitTensor
            results.append(ps.full_state_dict(model))
        return results

    saved, expected = run(save, replicas), dense()
    optimizer = torch.optim.Adam(expected.parameters())
    optimizer.load_state_dict(stepped(dense()).state_dict())
    stepped(expected, optimizer)
    assert_close(run(load, replicas), [[expected.state_dict()] * 2] * replicas)

"""parallelize with explicit plans: ties, flags, and errors that leave the model alone."""

import copy
import pickle

import pytest
import torch
from harness import CPU_BACKENDS, run
from torch import nn
from torch.testing import assert_close
from toy_model import Toy, batch, build, plan

import poptorch_shard as ps
from poptorch_shard.collectives import record
from poptorch_shard.nn import Column, Row, Vocab


def line():
    return ps.Mesh.from_shape((-1,))


@pytest.mark.parametrize(("heads", "groups", "replicas"), [(3, 3, 2), (6, 2, 4), (6, 3, 3), (3, 3, 1)])
def test_heads_and_kv_groups_match_dense(heads, groups, replicas):
    make = lambda: Toy(heads, groups)  # noqa: E731
    ps.testing.assert_matches_dense(make, batch(0), replicas, plan(heads // groups), tolerance=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_on_processes(backend):
    ps.testing.assert_matches_dense(Toy, batch(0), 1 if backend == "nccl" else 2, plan(), backend=backend)


def test_sibling_column_layers_share_one_gradient_sum():
    def body(_):
        model = ps.parallelize(build(), line(), plan())
        with record() as forward:
            loss = model(*batch(0))[1]
        with record() as backward:
            loss.backward()
        assert model.attention.q._siblings._last is None
        return [call.op for call in forward], [call.op for call in backward]

    assert run(body, 3)[0] == (["all_reduce"] * 3 + ["all_gather"], ["all_reduce"] * 3)


def test_it_starts_from_the_first_replicas_weights_and_keeps_flags():
    def body(group):
        model = build(seed=group.rank).eval()
        model.mlp[0].weight.requires_grad_(False)
        assert ps.parallelize(model, ps.Mesh.from_shape((2, 2), ("data", "tensor")), plan()) is model
        assert not model.mlp[0].weight.requires_grad and not model.mlp[0].training
        assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
        twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        assert_close(twin(*batch(0)), model(*batch(0)))
        return ps.full_state_dict(twin)

    assert_close(run(body, 4), [build().state_dict()] * 4, rtol=0, atol=0)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_tied_weight_stays_one_parameter(backend):
    def body(_):
        model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
        model[0].weight = model[1].weight = nn.Parameter(torch.tensor([[1.0, 0], [0, 1], [1, 1], [2, 0]]))
        ps.parallelize(model, line(), {"*": Vocab()})
        model(torch.tensor([0, 3])).sum().backward()
        return [parameter.grad.to_local().tolist() for parameter in model.parameters()]

    assert run(body, 2, backend=backend) == [[[[7, 2], [3, 0]]], [[[3, 0], [7, 2]]]]


def test_a_module_used_twice_and_torchs_own_encoder_layer():
    def shared():
        layer = nn.Linear(4, 4)
        return nn.Sequential(layer, nn.Tanh(), layer)

    ps.testing.assert_matches_dense(shared, torch.randn(2, 4), 3, {"2": Column(gather_output=True)})

    def body(_):
        layer, x = nn.TransformerEncoderLayer(4, 2, 7, batch_first=True).eval(), torch.randn(2, 3, 4)
        with torch.no_grad():
            expected = layer(x)
            assert_close(ps.parallelize(layer, line(), {"linear1": Column(), "linear2": Row()})(x), expected)

    run(body, 3)


def test_describe(capsys):
    table = run(lambda _: ps.describe(ps.parallelize(build(), line(), plan())), 2)[0]
    assert capsys.readouterr().out == f"{table}\n"
    rows = {row.split()[0]: " ".join(row.split()[1:]) for row in table.splitlines()}
    assert rows["embed.weight"] == "(11, 6) Shard(0) in (6, 5) 288" and "head.weight" not in rows
    assert rows["attention.o.weight"] == "(6, 12) Shard(1) in (8, 4) 384" and rows["norm.bias"] == "(6,) Replicate 48"


def hooked(model):
    model.mlp[3].register_forward_hook(lambda *_: None)


def failing(module, mesh):
    ps.nn.shard_parameter(module, "weight", mesh, ps.Shard(0))
    raise ps.ShardError("half done")


@pytest.mark.parametrize(
    ("styles", "prepare", "words"),
    [
        ({"mlp.0": Column(), "mlp.9": Row()}, None, "'mlp.9' matches no module.*'embed'"),
        (None, None, "no plan is known for Toy"),
        ({"embed": Vocab()}, None, r"embed.weight and head.weight are tied, but one is Shard\(0\).*whole"),
        ({"embed": Vocab(), "head": Row()}, None, r"tied.*Shard\(0\).*Shard\(1\)"),
        ({"mlp.0": Column(), "norm": Row()}, None, "cannot shard norm: a LayerNorm is no nn.Linear"),
        ({"mlp.0": Column(), "mlp.3": Row(unit=2)}, None, "cannot shard mlp.3: 7 features"),
        ({"mlp.[03]": Column(), "mlp.3": Row()}, None, "gives mlp.3 both"),
        ({"mlp.0": Column}, None, "use ps.nn.Column()"),
        ({"mlp.0": Column(), "norm": failing}, None, "cannot shard norm: half done"),
        ({"norm": lambda module, mesh: None}, None, "must return a module"),
        ({"mlp.3": Row()}, hooked, "has hooks"),
        (plan(), lambda model: ps.parallelize(model, line(), {"mlp.0": Column()}), "Toy is already parallelized"),
        (plan(), lambda model: model.norm.float() if line().rank else None, "replicas disagree"),
    ],
)
def test_errors_leave_the_model_as_it_was(styles, prepare, words):
    def body(group):
        model = build(seed=group.rank)
        if prepare:
            prepare(model)
        modules, parameters, values = list(model.modules()), list(model.parameters()), copy.deepcopy(model.state_dict())
        description = ps.describe(model, quiet=True)
        with pytest.raises(ps.ShardError, match=words):
            ps.parallelize(model, line(), styles)
        assert list(model.modules()) == modules and list(map(id, model.parameters())) == list(map(id, parameters))
        assert_close(model.state_dict(), values, rtol=0, atol=0)
        assert ps.describe(model, quiet=True) == description
        torch.optim.SGD(parameters, lr=0.1).step()

    run(body, 3)


def test_a_misplaced_argument_is_told_its_keyword():
    def body(_):
        model, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)), torch.ones(2, 4)
        for inputs in (x, (x,), {"input": x}):
            with pytest.raises(ps.ShardError, match="as example_inputs="):
                ps.parallelize(model, ps.Mesh([0, 1]), inputs)
        with pytest.raises(ps.ShardError, match=r"has no axis 'tensor'.*'tp'.*as axis="):
            ps.parallelize(model, ps.Mesh.from_shape((1, 2), ("dp", "tp")), example_inputs=x)

    run(body, 2)

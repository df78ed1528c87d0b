"""parallelize with explicit plans: ties, randomness, and errors that leave the model alone."""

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
        assert model.attention.q.siblings._last is None
        return [call.op for call in forward], [call.op for call in backward]

    assert run(body, 3)[0] == (["all_reduce"] * 3 + ["all_gather"], ["all_reduce"] * 3)


def test_it_starts_from_the_first_replicas_weights_and_keeps_flags():
    def body(group):
        model = build(seed=group.rank).eval()
        model.mlp[0].weight.requires_grad_(False)
        assert ps.parallelize(model, ps.Mesh.from_shape((2, 2), ("data", "tensor")), plan()) is model
        assert not model.mlp[0].weight.requires_grad and not model.mlp[0].training
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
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
        return [parameter.grad.tolist() for parameter in model.parameters()]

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


def train_with_dropout(group, reentrant):
    model = ps.parallelize(build(seed=group.rank, dropout=0.3, reentrant=reentrant), line(), plan())
    optimizer, masks = torch.optim.SGD(model.parameters(), lr=0.1), []
    model.mlp[2].register_forward_hook(lambda _, __, out: masks.append(out[..., :2] == 0))
    for step in range(3):
        torch.rand(group.rank)  # as when one replica samples something to log
        optimizer.zero_grad()
        model(*batch(step))[1].backward()
        optimizer.step()
    ps.testing.assert_replicas_agree(model)
    return ps.full_state_dict(model), torch.rand(3), masks


@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_dropout_never_makes_replicated_weights_drift(backend):
    (state, sample, masks), (_, other_sample, other_masks) = run(train_with_dropout, 2, None, backend=backend)
    assert torch.equal(sample, other_sample)
    assert len({str(mask.tolist()) for mask in masks + other_masks}) == 6
    for reentrant in (False, True):
        assert_close(run(train_with_dropout, 2, reentrant, backend=backend)[0][:2], (state, sample))


def test_split_regions_leave_the_shared_stream_where_it_was():
    def body(group, sharded):
        model = nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.5 * sharded), nn.Linear(7, 4), nn.Linear(4, 5))
        if sharded:
            ps.parallelize(model, line(), {"0": Column(), "2": Row(), "3": Column()})
        first, second = model(torch.ones(9, 4)), model(torch.ones(9, 4))
        return torch.rand(3), torch.equal(first, second)

    (expected, _), results = run(body, 1, False)[0], run(body, 3, True)
    assert all(torch.equal(sample, expected) and not repeated for sample, repeated in results)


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


def twice(module, mesh):
    module.register_forward_hook(lambda _, __, out: ps.collectives.all_reduce_cross_replica_sum(out, mesh, True))
    return module


def test_assert_matches_dense_names_what_differs():
    def make():
        return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 7), nn.Softmax(-1), nn.Linear(7, 2))

    with pytest.raises(AssertionError, match="the gradient of 0.weight differs.*3 times.*off by the replica count"):
        ps.testing.assert_matches_dense(make, torch.randn(2, 4), 3, {"0": twice})
    with pytest.raises(AssertionError, match="output differs") as raised:
        ps.testing.assert_matches_dense(make, torch.randn(2, 4), 3, {"1": Column(), "3": Row()})
    assert "replica count" not in str(raised.value)


def test_assert_replicas_agree_names_the_parameter_on_all_replicas():
    def body(group, name):
        model = ps.parallelize(build(), ps.Mesh.from_shape((2, 2), ("data", "tensor")), plan())
        ps.testing.assert_replicas_agree(model)
        model.get_parameter(name).data[0] += 1e-12 * (group.rank == 3)
        with pytest.raises(AssertionError) as raised:
            ps.testing.assert_replicas_agree(model)
        return str(raised.value).partition(". ")[0]

    assert run(body, 4, "norm.bias") == ["norm.bias differs between replicas 0 and 3"] * 4
    assert run(body, 4, "mlp.0.bias") == ["mlp.0.bias differs between replicas 1 and 3"] * 4


class SideBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.skip = nn.Linear(4, 7), nn.Linear(7, 4), nn.Linear(4, 4)

    def forward(self, x, fail=False):
        hidden = torch.dropout(self.up(x), 0.5, True)
        with ps.nn.shared_random():
            side = self.skip(torch.dropout(x, 0.5, True))
        assert not fail
        return (self.down(torch.dropout(hidden, 0.5, True)) + torch.dropout(side, 0.5, True)).square().mean()


def test_shared_random_and_an_error_inside_a_split_region():
    def body(_):
        model = ps.parallelize(SideBranch(), line(), {"up": Column(), "down": Row()})
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), line())
        with pytest.raises(AssertionError):
            step(torch.randn(5, 4), fail=True)
        losses = [step(torch.randn(5, 4)).item() for _ in range(3)]
        ps.testing.assert_replicas_agree(model)
        return losses

    first, *others = run(body, 3)
    assert others == [first] * 2

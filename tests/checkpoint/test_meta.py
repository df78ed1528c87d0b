"""Models that are built and sharded on the meta device, and get their values afterwards."""

import copy

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from toy_model import Toy, batch, build, plan, train_dense

import poptorch_shard as ps

NAMES = ("data", "tensor")
MLP = {"0": ps.nn.Column(sections=(4, 3), gather_output=True), "2": ps.nn.Row(input_is_sharded=False)}


def on_meta(make, styles, shape=(1, -1)):
    with torch.device("meta"):
        model = make()
    return ps.parallelize(model, ps.Mesh.from_shape(shape, NAMES), styles)


def mlp():
    return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 5), nn.MultiheadAttention(6, 2))


class Largest(TorchDispatchMode):
    """The most elements of any real float tensor."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if torch.is_tensor(out) and out.is_floating_point() and not out.is_meta:
            self.elements = max(self.elements, out.numel())
        return out


def test_parallelize_allocates_nothing_and_gives_the_usual_shapes():
    def body(_):
        with Largest() as largest:
            model = on_meta(Toy, plan())
        assert largest.elements == 0 and all(p.is_meta for p in model.parameters())
        real = ps.parallelize(Toy(), ps.Mesh([0, 1, 2]), plan())
        return [{name: ps.to_local(p).shape for name, p in each.named_parameters()} for each in (model, real)]

    assert all(ours == usual for ours, usual in run(body, 3))


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2)], ids=str)
def test_materialize_gives_the_dense_models_weights_for_the_first_replicas_seed(shape):
    def body(group):
        model = on_meta(mlp, MLP, shape)
        torch.manual_seed(group.rank)
        assert ps.materialize(model, "reset_parameters") is model and all(
            isinstance(p, nn.Parameter) for p in model.parameters()
        )
        return ps.full_state_dict(model)

    torch.manual_seed(0)
    assert_close(run(body, shape[0] * shape[1]), [mlp().state_dict()] * (shape[0] * shape[1]), rtol=0, atol=0)


def test_hand_built_layers():
    def make(group, device):
        options = {"replication_factor": group, "device": device}
        layers = ps.nn.VocabParallelEmbedding(5, 4, 1, **options), ps.nn.ColumnParallelLinear(4, 7, **options)
        return nn.Sequential(*layers, ps.nn.RowParallelLinear(7, 2, **options))

    def body(group):
        model = make(group, "meta")
        with pytest.raises(ps.ShardError, match="VocabParallelEmbedding.*is on the meta device"):
            model(torch.tensor([1]))
        torch.manual_seed(0)
        ours = ps.materialize(model, "reset_parameters").state_dict()
        torch.manual_seed(0)
        assert_close(dict(ours), dict(make(group, "cpu").state_dict()), rtol=0, atol=0)

    run(body, 3)


def scaled(module):
    if isinstance(module, (nn.Linear, nn.Embedding, nn.LayerNorm)):
        for parameter in module.parameters():
            parameter.data.normal_()
    if isinstance(module, nn.Sequential):  # a parent that adjusts, and one that replaces, a child's weight
        module[3].weight.mul_(0.1)
        module[0].bias = nn.Parameter(torch.arange(7.0))


def test_your_own_init_ties_and_parents():
    def body(_):
        model = on_meta(Toy, plan())
        model.norm.weight.requires_grad_(False)
        torch.manual_seed(0)
        ps.materialize(model, scaled)
        assert model.head.weight is model.embed.weight and not model.norm.weight.requires_grad
        return ps.full_state_dict(model), model(*batch(0))[1].detach()

    dense = Toy()
    dense.head.weight = nn.Parameter(torch.empty(11, 6))  # the first holder's values count
    torch.manual_seed(0)
    with torch.no_grad():
        dense.apply(scaled)
    dense.head.weight = dense.embed.weight
    assert_close(run(body, 3), [(dense.state_dict(), dense(*batch(0))[1].detach())] * 3)


class Masked(nn.Sequential):
    def __init__(self, dtype=torch.bool):
        super().__init__(nn.Linear(4, 7))
        self.register_buffer("mask", torch.ones(3, 3, dtype=dtype).tril(), persistent=False)


class Resetting(Masked):
    def reset_parameters(self):
        self.mask.fill_(1).tril_()


def half_set(module):
    if isinstance(module, nn.Linear):
        module.weight[:-1].zero_(), module.bias.zero_()


def with_list():
    model = Resetting()
    model[0].tables = [torch.ones(2)]
    return model


def with_attribute():
    model = Resetting()
    model[0].table = torch.ones(2)
    return model


@pytest.mark.parametrize(
    ("make", "init", "words"),
    [
        (Masked, None, "nothing has given all of mask a value; give its module a reset_parameters"),
        (lambda: Masked(torch.float32), None, "all of mask"),
        (Resetting, half_set, "all of 0.weight a value; have init fill it"),
        (Resetting, lambda module: setattr(module, "mask", torch.ones(2)), r"mask was given shape \(2,\)"),
        (with_list, None, "0.tables is on the meta device, but is no parameter or buffer"),
        (with_attribute, None, "0.table is on the meta device, but is no parameter or buffer"),
        (Resetting, 3, "a function of one module"),
    ],
)
def test_nothing_is_left_unset_silently(make, init, words):
    def body(_):
        model = on_meta(make, {})
        with pytest.raises(ps.ShardError, match=words):
            ps.materialize(model, init or "reset_parameters")
        assert all(x.is_meta for x in (*model.parameters(), *model.buffers()))

    run(body, 2)


def test_an_init_that_fails_on_one_replica_fails_on_all():
    def body(group):
        with pytest.raises((ZeroDivisionError, ps.ShardError), match="division"):
            ps.materialize(on_meta(mlp, MLP), lambda module: 1 / group.rank)

    run(body, 2)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def test_load_fills_a_meta_model_and_its_optimizer(tmp_path):
    dense = build()
    optimizer = adam(dense)
    train_dense(dense, optimizer, [0])
    ps.save(dense, tmp_path / "file", optimizer, extra=7)
    expected = train_dense(dense, optimizer, [1, 2])

    def body(_):
        model = copy.deepcopy(on_meta(build, plan(), (2, 2)))
        optimizer, other, mesh = adam(model), adam(model), ps.Mesh.from_shape((2, 2), NAMES)
        step = ps.training_model(model, optimizer, mesh)
        savers = (lambda *_: ps.save(model, tmp_path / "other"), lambda *_: ps.full_state_dict(model))
        for call in (model, step, ps.inference_model(model, mesh), *savers):
            with pytest.raises(ps.ShardError, match="embed.weight is on the meta device.*ps.load or ps.materialize"):
                call(*batch(0))
        with Largest() as largest:
            assert ps.load(model, tmp_path / "file", optimizer) == 7
        assert largest.elements <= 6 * 12 and model.head.weight is model.embed.weight
        with pytest.raises(ps.ShardError, match="embed.weight as it was before it was given values"):
            ps.training_model(model, other, mesh)
        return [step(*batch(index)) for index in (1, 2)]

    assert_close(run(body, 4), [expected] * 4)


def test_buffers_that_no_file_holds(tmp_path):
    dense = Resetting()
    ps.save(dense, tmp_path / "file")

    def body(_):
        model, lacking = (on_meta(kind, {"0": ps.nn.Column()}) for kind in (Resetting, Masked))
        state = torch.get_rng_state()
        ps.load(model, tmp_path / "file")
        assert torch.equal(state, torch.get_rng_state())
        with pytest.raises(ps.ShardError, match="all of mask"):
            ps.load(lacking, tmp_path / "file")
        assert lacking[0].weight.is_meta
        lacking.mask = dense.mask
        ps.load(lacking, tmp_path / "file")
        return model.mask, ps.full_state_dict(model), ps.full_state_dict(lacking)

    assert_close(run(body, 3), [(dense.mask, dense.state_dict(), dense.state_dict())] * 3)


@pytest.mark.filterwarnings("ignore:.*in part")
@pytest.mark.parametrize("frozen", [False, True])
def test_what_a_file_lacks_stays_on_meta(tmp_path, frozen):
    dense = mlp()
    dense[0].requires_grad_(False)
    ps.save(dense, tmp_path / "file", trainable_only=True)

    def body(_):
        model = on_meta(mlp, MLP)
        model[0].requires_grad_(not frozen)
        if not frozen:
            with pytest.raises(ps.ShardError, match="lacks 0.weight"):
                ps.load(model, tmp_path / "file")
            assert all(p.is_meta for p in model.parameters())
        ps.load(model, tmp_path / "file", strict=frozen)
        assert [name for name, p in model.named_parameters() if p.is_meta] == ["0.weight", "0.bias"]
        with pytest.raises(ps.ShardError, match="0.weight is on the meta device"):
            model(torch.ones(2, 4))
        return ps.full_state_dict(ps.materialize(model, "reset_parameters"))["2.weight"]

    assert_close(run(body, 3), [dense[2].weight.detach()] * 3)


def totals(table):
    rows = table.splitlines()
    rows = rows[next(i for i, row in enumerate(rows) if row.startswith("replicas")) + 1 :]
    return {" ".join(row.split()[:-4]): [int(cell.replace(",", "")) for cell in row.split()[-4:]] for row in rows}


def test_describe_sizes_a_job_with_no_replicas_running():
    def make():
        model = Toy()
        model.mlp[0].requires_grad_(False)
        return model

    def body(_):
        model = ps.parallelize(make(), ps.Mesh.from_shape((2, 2), NAMES), plan())
        return [
            4 * sum(ps.to_local(p).numel() for p in model.parameters() if p.requires_grad or every)
            for every in (True, False)
        ]

    model = on_meta(make, plan(), (2, 2))
    found, real = totals(ps.describe(model, quiet=True)), run(body, 4)
    for who, (weights, trained) in zip(("0, 2", "1, 3"), real):
        assert found[who] == [weights, trained, 2 * trained, weights + 3 * trained]
    assert real[0][0] / 2 <= found["the most with fully_shard"][0] < 0.55 * real[0][0]
    with pytest.raises(ps.ShardError, match="sharded while no replicas were running"):
        run(lambda _, model: ps.materialize(model, "reset_parameters"), 4, model)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="fully_shard on CPUs needs a recent torch")
@pytest.mark.parametrize(("backend", "shape"), [("gloo", (2, 2)), ("gloo", (3, 1))])
def test_fully_shard_from_meta_to_dense_files_and_back(tmp_path, backend, shape):
    def start(mesh):
        with torch.device("meta"):
            model = build()
        if shape[1] > 1:
            ps.parallelize(model, mesh, {**plan(), "attention.q": ps.nn.Column(unit=4, sections=(12,))})
        for module in (model.attention, model):
            ps.fully_shard(module, mesh)
        return model

    def body(group):
        mesh = ps.Mesh.from_shape(shape, NAMES)
        model, resumed = start(mesh), start(mesh)
        torch.manual_seed(0)
        first = ps.full_state_dict(ps.materialize(model, "reset_parameters"))
        optimizer, fresh = adam(model), adam(resumed)
        step = ps.training_model(model, optimizer, mesh, max_grad_norm=0.5)
        step(*batch(0))
        with torch.no_grad():
            model(*batch(0))  # which leaves the outermost parameters gathered
        ps.save(model, tmp_path / "file", optimizer)
        ps.load(resumed, tmp_path / "file", fresh)
        ps.load(model, tmp_path / "file", optimizer)
        own = 8 * sum(p.to_local().numel() for p in model.parameters())
        rows = totals(ps.describe(model, quiet=True))
        assert [sizes[0] for who, sizes in rows.items() if str(group.rank) in who or who == "all"] == [own]
        steps = step, ps.training_model(resumed, fresh, mesh, max_grad_norm=0.5)
        return first, [[each(*batch(index)) for index in (1, 2)] for each in steps]

    results = run(body, shape[0] * shape[1], backend=backend)
    with torch.device("meta"):
        dense = build()
    torch.manual_seed(0)
    first = copy.deepcopy(ps.materialize(dense, "reset_parameters").state_dict())
    losses = train_dense(dense, adam(dense), range(3), 0.5)[1:]
    assert_close(results, [(first, [losses] * 2)] * len(results))
    optimizer = adam(dense)
    ps.load(dense, tmp_path / "file", optimizer)
    assert_close(train_dense(dense, optimizer, [1, 2], 0.5), losses)

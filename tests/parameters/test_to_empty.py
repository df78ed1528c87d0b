"""`to_empty` gives memory and no values. Nothing may pass for initialised because of it."""

import pytest
import torch
from harness import SLOW_GLOO, run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(2, 4), nn.LayerNorm(4), nn.Linear(4, 2)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.empty(4), persistent=False)
        self.register_buffer("order", torch.empty(4, dtype=torch.long), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.table.copy_(torch.arange(4) / 7), self.order.copy_(torch.arange(4).flip(0))

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids))[..., self.order] + self.table)


IDS = torch.tensor([[0, 1, 1]])


def on_meta(mesh=None):
    """On three replicas, the last one's shards have no elements."""
    with torch.device("meta"):
        model = Tied()
    return ps.parallelize(model, mesh or ps.Mesh([0, 1, 2]), {"embed": ps.nn.Vocab(), "head": ps.nn.Vocab()})


@pytest.mark.parametrize("backend", ["simulator", SLOW_GLOO])
def test_load_and_materialize_fill_what_it_left(tmp_path, backend):
    dense = Tied()
    ps.save(dense, tmp_path / "file")

    def start():
        if backend == "simulator":
            return on_meta()
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        return ps.fully_shard(on_meta(mesh), mesh)

    def body(_):
        loaded, made, usual = start().to_empty(device="cpu"), start().to_empty(device="cpu"), start()
        assert loaded.head.weight is loaded.embed.weight
        optimizer = torch.optim.SGD(loaded.parameters(), 0.1)
        ps.load(loaded, tmp_path / "file")
        optimizer.step()  # it is not stale
        for model in (made, usual):
            torch.manual_seed(0)
            ps.materialize(model, "reset_parameters")
        assert_close(made(IDS), usual(IDS), rtol=0, atol=0)
        return loaded(IDS).detach()

    if backend == "gloo" and torch.__version__ < "2.8":
        pytest.skip("fully_shard on CPUs needs a recent torch")
    replicas = 3 if backend == "simulator" else 4
    assert_close(run(body, replicas, backend=backend), [dense(IDS).detach()] * replicas)


def test_what_was_filled_since_is_kept_and_the_rest_is_named(tmp_path):
    dense = Tied()
    nn.init.normal_(dense.norm.weight)

    def body(_):
        model = on_meta()
        nn.Sequential(model).to_empty(device="cpu")
        model.load_state_dict(dense.state_dict())
        for use in (lambda: model(IDS), lambda: ps.save(model, tmp_path / "file")):
            with pytest.raises(ps.ShardError, match="table has had no values since to_empty"):
                use()
        return ps.materialize(model)(IDS).detach()

    assert_close(run(body, 3), [dense(IDS).detach()] * 3)


@pytest.mark.filterwarnings("ignore:.*in part")
def test_what_a_file_lacks_or_a_failure_leaves_is_still_empty(tmp_path):
    dense = Tied()
    dense.norm = nn.Identity()
    ps.save(dense, tmp_path / "file")

    def body(_):
        model = on_meta().to_empty(device="cpu")
        with pytest.raises(ps.ShardError, match="all of table"):
            ps.materialize(model, lambda module: [p.fill_(5) for p in module.parameters(recurse=False)])
        ps.load(model, tmp_path / "file", strict=False)
        with pytest.raises(ps.ShardError, match="norm.weight has had no values"):
            model(IDS)
        return ps.full_state_dict(ps.materialize(model, "reset_parameters"))

    assert_close(run(body, 3), [{**dense.state_dict(), "norm.weight": torch.ones(4), "norm.bias": torch.zeros(4)}] * 3)


def emptied():
    with torch.device("meta"):
        return Tied().to_empty(device="cpu")


def test_a_call_before_parallelize_is_refused_unless_the_model_has_been_filled():
    def body(_):
        mesh, plan = ps.Mesh([0, 1]), {"head": ps.nn.Vocab()}
        with pytest.raises(ps.ShardError, match="table has had no values since to_empty; leave that call out"):
            ps.parallelize(model := emptied(), mesh, plan)
        model.load_state_dict(dense.state_dict()), model.reset_parameters()
        out = ps.parallelize(model, mesh, plan)(IDS).detach()
        plain = nn.Sequential(nn.Linear(2, 3, device="meta")).to_empty(device="cpu")
        with pytest.raises(ps.ShardError, match="to_empty has taken the model off the meta device"):
            ps.materialize(ps.parallelize(plain, mesh, {"0": ps.nn.Vocab()}), "reset_parameters")
        return out

    dense = Tied()
    assert_close(run(body, 2), [dense(IDS).detach()] * 2)


def test_load_fills_the_unsaved_buffers_of_a_dense_model(tmp_path):
    ps.save(dense := Tied(), tmp_path / "file")
    ps.load(model := emptied(), tmp_path / "file")
    assert_close(model(IDS), dense(IDS))

"""Random streams: shared where activations are replicated, and each replica's own where they are split."""

import pytest
import torch
from harness import run, unchecked
from torch import nn
from torch.testing import assert_close
from toy_model import batch, build, plan

import poptorch_shard as ps
from poptorch_shard.nn import Column, Row, Vocab


def line():
    return ps.Mesh.from_shape((-1,))


def train_with_dropout(group, reentrant):
    model = ps.parallelize(build(seed=group.rank, dropout=0.3, reentrant=reentrant), line(), unchecked(plan()))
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
            ps.parallelize(model, line(), {"0": Column(), "2": Row(), "3": Vocab(gather_output=False)})
        first, second = model(torch.ones(9, 4)), model(torch.ones(9, 4))
        return torch.rand(3), torch.equal(first, second)

    (expected, _), results = run(body, 1, False)[0], run(body, 3, True)
    assert all(torch.equal(sample, expected) and not repeated for sample, repeated in results)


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


class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x)  # on, whatever the module's mode


@pytest.mark.parametrize("mode", ["a frozen column layer", "only dropout trains", "functional dropout in eval mode"])
def test_dropout_after_a_column_layer_in_eval_mode(mode):
    def body(_):
        first, second = (Functional() if "functional" in mode else nn.Dropout() for _ in range(2))
        model = nn.Sequential(nn.Linear(4, 7), first, nn.Linear(7, 5), second, nn.Linear(5, 2))
        ps.parallelize(model, ps.Mesh([0, 1, 2]), {"0": ps.nn.Column(), "2": ps.nn.Row()})
        (model[0] if "frozen" in mode else model).eval()
        first.train("only" in mode or first.training), second.train("only" in mode or second.training)
        step = ps.training_model(
            model, torch.optim.SGD(model.parameters(), lr=0.1), ps.Mesh([0, 1, 2]), loss_fn=torch.std
        )
        losses = [step(torch.ones(9, 4)) for _ in range(3)]
        ps.testing.assert_replicas_agree(model)
        with torch.set_grad_enabled("functional" in mode):
            return losses, model(torch.ones(9, 4)).detach()

    first, *others = run(body, 3)
    assert_close(others, [first] * 2, rtol=0, atol=0)


def test_torch_func_is_refused_on_all_replicas():
    def body(_):
        model = ps.parallelize(nn.Sequential(nn.Linear(2, 3)), ps.Mesh([0, 1]), {"0": ps.nn.Column(gather_output=True)})
        for transformed in (torch.func.vmap(model), torch.func.grad(lambda x: model(x).sum())):
            with pytest.raises(ps.ShardError, match="torch.func cannot transform"):
                transformed(torch.ones(4, 2))
        return model(torch.ones(2)).shape

    assert run(body, 2) == [(3,)] * 2


@pytest.mark.parametrize("shape", [(2, 2), (3, 1)])
def test_data_replicas_draw_their_own_masks_in_a_loop_of_your_own(shape):
    def body(_):
        model = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 200), nn.Dropout(0.5))
        ps.parallelize(model, ps.Mesh.from_shape(shape, ("data", "tensor")), {"0": Column(), "1": Row()})
        x = torch.ones(4, requires_grad=True)
        masks = [model(x) == 0 for _ in range(2)]
        with torch.random.fork_rng([]):
            (expected,) = torch.autograd.grad(model(x).sum(), x)
        out = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
        assert_close(torch.autograd.grad(out.sum(), x)[0], expected)
        return [str(mask.tolist()) for mask in (*masks, model(x) == 0)], torch.rand(3).tolist()

    masks, batches = zip(*run(body, shape[0] * shape[1]))
    assert all(own == masks[rank - rank % shape[1]] for rank, own in enumerate(masks))
    assert len({mask for own in masks for mask in own}) == 3 * shape[0]
    assert batches.count(batches[0]) == len(batches)


def test_dropout_between_hand_built_layers_is_refused_until_they_are_set_up():
    def body(group):
        up = ps.nn.ColumnParallelLinear(4, 400, replication_factor=group)
        model = nn.Sequential(up, nn.Dropout(0.5), ps.nn.RowParallelLinear(400, 4, replication_factor=group))
        with pytest.raises(ps.ShardError, match=r"drawn between a column layer and this row layer.*mesh, {}\)"):
            model(torch.ones(4))
        model[2](up(torch.randn(4))), model.eval()(torch.randn(4))
        ps.parallelize(model, line(), {}).train()
        masks = []
        model[1].register_forward_hook(lambda _, __, out: masks.append((out == 0).tolist()))
        model(torch.ones(4))
        return masks

    first, second = run(body, 2)
    assert first != second


@pytest.mark.skipif(torch.__version__ < "2.1", reason="no hook runs after an error")
def test_data_replicas_draw_the_same_batches_after_a_call_that_raised():
    def body(_):
        model = ps.parallelize(nn.Sequential(nn.Linear(4, 4)), ps.Mesh.from_shape((2, 1), ("data", "tensor")), {})
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.ones(2, 3))
        model(torch.ones(2, 4))
        return torch.rand(3).tolist()

    first, second = run(body, 2)
    assert first == second

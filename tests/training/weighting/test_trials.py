"""What a step learns at its first call: which models it may cut, and what the trial leaves alone."""

import copy

import numpy
import pytest
import torch
import torch.nn.functional as F
from harness import SLOW_GLOO, run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

X = torch.randn(7, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, between=lambda _, x: x, finish=lambda _, out: out.square().mean(), part=None):
        super().__init__()
        self.up, self.part, self.down = nn.Linear(4, 6), part, nn.Linear(6, 3)
        self.between, self.finish = between, finish
        self.double()

    def forward(self, x):
        return self.finish(self, self.down(self.between(self, self.up(x)).tanh()))


def check(dense, x=X, replicas=3, backend="simulator", prepare=lambda model: None, **options):
    """Two steps, and the buffers that they leave."""

    def train(model, step):
        return [step(x).detach(), step(x.flip(0)).detach()], model.state_dict()

    def replica(_):
        prepare(model := copy.deepcopy(dense))
        mesh = ps.Mesh(list(range(replicas)), ("data",))
        return train(model, ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh, **options))

    def plain(x):
        optimizer.zero_grad()
        (loss := model(x)).backward()
        optimizer.step()
        return loss

    actual = run(replica, replicas, backend=backend)
    prepare(model := copy.deepcopy(dense))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_close(actual, [train(model, plain)] * replicas, rtol=1e-9, atol=1e-12)


class Kernel(torch.autograd.Function):
    """It computes where torch cannot see."""

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Slopes(Net):
    def forward(self, x):
        out = self.down(self.up(x := x.clone().requires_grad_()).tanh())
        return torch.autograd.grad(out, x, torch.ones_like(out), create_graph=True)[0].square().mean()


def penalised(net, out):
    return out.square().sum() + 0.1 * sum(p.square().sum() for p in net.parameters())


MODELS = {
    "lstm": lambda: Net(lambda net, x: net.part(x)[0], part=nn.LSTM(6, 6, batch_first=True)),
    "fft": lambda: Net(lambda _, x: torch.fft.fft(x, dim=1).real),
    "a kernel": lambda: Net(lambda _, x: Kernel.apply(x)),
    "attention": lambda: Net(
        lambda net, x: net.part(x), part=nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    ),
    "a mean that is only kept": lambda: Net(lambda net, x: (setattr(net, "kept", x.detach().mean(0)), x)[1]),
    "a penalty on the weights": lambda: Net(finish=penalised),
    "a penalty on gradients": Slopes,
    "batch norm in eval mode": lambda: Net(lambda net, x: net.part(x), part=nn.BatchNorm1d(5).eval()),
}


@pytest.mark.parametrize("name", MODELS)
def test_ordinary_models_train_as_dense_ones(name):
    check(MODELS[name](), accumulation_steps=2)


class Activated(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("rows", [7, 2])  # with 2, a replica has none
@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(5), Activated(5, momentum=None), nn.BatchNorm1d(5, affine=False, track_running_stats=False)],
    ids=["plain", "a subclass", "bare"],
)
def test_batch_norm_takes_the_whole_batchs_statistics(norm, rows):
    check(Net(lambda net, x: net.part(x), part=norm), X[:rows])


@pytest.mark.parametrize("backend", [SLOW_GLOO])
def test_batch_norm_in_processes_and_in_a_checkpoint(backend):
    def between(net, x):
        return torch.utils.checkpoint.checkpoint(net.part, x, use_reentrant=False)

    check(Net(between, part=nn.BatchNorm1d(5)), backend=backend)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Net(lambda net, x: net.part(x), part=nn.BatchNorm1d(5)), "batch_norm in part, which mixes the rows"),
        (Net(lambda net, x: net.part(x), part=nn.TransformerEncoderLayer(6, 2, 8)), "in part.self_attn, which mixes"),
        (Net(lambda _, x: x + x[torch.randperm(len(x))]), "add in the model, which mixes"),
        (Net(finish=lambda _, y: F.cross_entropy(y[:, 0] @ y[:, 1].T, torch.arange(len(y)))), "mm in the model"),
        (Net(finish=lambda _, y: y[:, 0, 0].topk(len(y) // 2 + 1).values.mean()), "topk in the model"),
        (Net(finish=lambda _, y: y.max()), "combines the rows with max"),
        (Net(finish=lambda _, y: Kernel.apply(y.mean()[None])[0]), "differs by part"),
        (
            Net(
                lambda net, x: (net.part.running_mean.lerp_(x.detach().mean((0, 2)), 0.1), x)[1], part=nn.BatchNorm1d(5)
            ),
            "the buffer part.running_mean",
        ),
    ],
    ids=["batch norm", "sequence first", "mixup", "contrastive", "hardest", "maximum", "unseen", "a running mean"],
)
def test_what_mixes_rows_is_refused_on_all_replicas_before_any_update(model, words):
    def replica(group):
        own, mesh = copy.deepcopy(model), ps.Mesh([0, 1], ("data",))
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
        with pytest.raises(ps.ShardError, match=f"{words}.*pass loss_weight="):
            ps.training_model(own, optimizer, mesh, accumulation_steps=2)(X)
        assert_close(list(own.parameters()), list(model.parameters()), rtol=0, atol=0)
        return ps.training_model(own, optimizer, mesh, accumulation_steps=2, loss_weight=len)(X).isfinite()

    assert all(run(replica, 2))


def test_a_loss_that_is_changed_unseen_is_refused():
    def finish(_, out):
        (loss := out.square().mean() * 2).detach().numpy()[...] *= 3
        return loss

    with pytest.raises(ps.ShardError, match="changed by code that torch cannot see"):
        check(Net(finish=finish))


@pytest.mark.parametrize("backend", ["simulator", "shm", SLOW_GLOO])
def test_a_sum_may_pass_through_a_collective(backend):
    def replica(_):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))

        def finish(_, out):
            own = out[:, mesh["tensor"].rank :: 2].square().sum()
            return ps.collectives.all_reduce_cross_replica_sum(own, mesh["tensor"]) / len(out)

        return ps.inference_model(Net(finish=finish), mesh)(X)

    torch.manual_seed(0)
    assert_close(run(replica, 4, backend=backend), [Net(finish=lambda _, y: y.square().sum() / 7)(X).detach()] * 4)


@pytest.mark.parametrize("draw", [lambda n: torch.randint(9, (n,)), lambda n: torch.tensor(numpy.random.rand(n))])
def test_random_numbers_for_each_row_are_no_dependence_on_others(draw):
    model = Net(finish=lambda _, out: (out.square().mean((1, 2)) * draw(len(out))).mean())
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), ps.Mesh([0]), accumulation_steps=2)
    assert step(X) > 0


def test_a_mode_that_mixes_rows_is_tried_when_it_comes():
    model = Net(lambda net, x: x - x.mean(0) if net.training else x).eval()
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), ps.Mesh([0]), accumulation_steps=2)
    assert_close(step(X), model(X))
    model.train()
    with pytest.raises(ps.ShardError, match="mean in the model"):
        step(X)


def test_a_branch_that_starts_later_is_tried_when_it_comes():
    model = Net(lambda net, x: x - x.mean(0) if net.epoch > 1 else x)
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), ps.Mesh([0]), accumulation_steps=2)
    for model.epoch in range(2):
        assert_close(step(X), model(X))
    model.epoch = 2
    with pytest.raises(ps.ShardError, match="mean in the model"):
        step(X)


def test_a_branch_that_only_the_real_weights_take_may_have_a_mean():
    model = Net(finish=lambda _, y: y[y > 50].square().mean() if (y > 50).any() else y.sum() * 0)
    model.down.bias.data[0] = 60
    check(model, accumulation_steps=1, replicas=2, x=X[:4])


class Contrastive(Net):
    def forward(self, x, group=None):
        own = self.up(x[:, 0])
        sizes = (
            [len(own)]
            if group is None
            else ps.collectives.all_gather_cross_replica(torch.tensor(len(own)), group).tolist()
        )
        everyones = own if group is None else ps.collectives.all_gather_cross_replica(own, group, dim=0, sizes=sizes)
        return (own @ everyones.T).logsumexp(1).mean()


def test_a_model_may_gather_rows_where_the_parts_run_side_by_side():
    torch.manual_seed(0)
    dense = Contrastive()

    def replica(group):
        model, mesh = Contrastive(), ps.Mesh([0, 1], ("data",))
        optimizer, forward = torch.optim.SGD(model.parameters(), lr=0), ps.inference_model(model, mesh)
        with pytest.raises(ps.ShardError, match="mm in the model"):
            ps.training_model(model, optimizer, mesh, accumulation_steps=2)(X, group)
        with pytest.raises(ps.ShardError, match="each needs a row at the step's first call"):
            forward(X[:1], group)
        return ps.training_model(model, optimizer, mesh)(X, group), forward(X, group), forward(X[:1], group)

    assert_close(run(replica, 2), [(dense(X), dense(X), dense(X[:1]))] * 2)


def test_the_model_is_tried_once_and_hooks_that_only_look_do_not_see_it():
    calls, seen = [], []
    model = Net(lambda _, x: (calls.append(len(x)), x)[1])
    model.up.register_forward_hook(lambda _, __, out: seen.append(len(out)))
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), ps.Mesh([0]), accumulation_steps=2)
    state = torch.get_rng_state()
    step(X), step(X[:6])
    assert (calls, seen) == ([4, 2, 4, 3, 3, 3], [4, 3, 3, 3]) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hook_that_mixes_rows_is_refused(kind):
    def hook(_, *given):
        return given[1] - given[1].mean(0) if kind == "forward" else given[0][0] - given[0][0].mean(0)

    with pytest.raises(ps.ShardError, match="mean in"):
        check(Net(), prepare=lambda model: getattr(model.up, f"register_{kind}_hook")(hook))


def test_a_hook_on_a_split_layer_that_mixes_rows_is_refused():
    def replica(_):
        model = ps.parallelize(Net(), mesh := ps.Mesh([0, 1]), {"up": ps.nn.Column(), "down": ps.nn.Row()})
        model.up.register_forward_hook(lambda _, __, out: out - out.mean(0))
        model(X)
        with pytest.raises(ps.ShardError, match="mean in up, which mixes"):
            ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh, accumulation_steps=2)(X)

    run(replica, 2)


def test_a_loss_may_use_what_a_hook_has_stored():
    def prepare(model):
        stored = {}
        model.up.register_forward_hook(lambda _, __, out: stored.update(out=out))
        model.finish = lambda _, out: out.square().mean() + stored["out"].abs().mean()

    check(Net(), prepare=prepare, accumulation_steps=2)


def test_a_model_on_the_users_own_shards_may_have_a_mean():
    class ByHand(nn.Module):
        def __init__(self, weight, group=None):
            super().__init__()
            self.weight, self.group = nn.Parameter(weight.clone()), group

        def forward(self, x):
            y = x @ self.weight
            y = (
                y
                if self.group is None
                else ps.collectives.all_gather_cross_replica_identical_grads_in(y, self.group, dim=-1)
            )
            return (y * torch.arange(4)).square().mean()

    def replica(_):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        model = ByHand(X[0, :4].chunk(2, 1)[mesh["tensor"].rank], mesh["tensor"])
        return ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh)(X)

    assert_close(run(replica, 4), [ByHand(X[0, :4])(X).detach()] * 4)


class Pictures(Net):
    """Its patches have a dim 0 of their own."""

    def forward(self, x, patches=None):
        extra = 0 if patches is None else F.pad(self.up(patches).sum(0, keepdim=True), (0, 0, 0, 0, 0, len(x) - 1))
        return self.down(self.up(x) + extra).square().mean()


def test_local_batches_take_arguments_of_any_sizes():
    torch.manual_seed(0)
    (loss := (dense := Pictures())(X, X[:5] * 2)).backward()

    def replica(group):
        model, mesh = Pictures(), ps.Mesh([0, 1], ("data",))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh, batch="local")
        return step(X[3:]) if group.rank else step(X[:3], X[:5] * 2), [p.grad for p in model.parameters()]

    assert_close(run(replica, 2), [(loss.detach(), [p.grad for p in dense.parameters()])] * 2)


def test_local_batches_may_have_their_rows_on_dim_1():
    dense = Net(lambda net, x: net.part(x)[0], part=nn.GRU(6, 6))

    def replica(group):
        model, mesh = copy.deepcopy(dense), ps.Mesh([0, 1], ("data",))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh, batch="local")
        return step(X.split([3, 2], 1)[group.rank])

    assert_close(run(replica, 2), [dense(X).detach()] * 2)


def test_an_argument_with_its_rows_elsewhere_is_refused_by_name():
    class Turned(Net):
        def forward(self, x, positions):
            return super().forward(x + torch.stack([positions[i] for i in range(3)]).sum(0)[..., None])

    model = Turned()
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), ps.Mesh([0]), accumulation_steps=2)
    with pytest.raises(ps.ShardError, match=r"cut from dim 0 of .*'positions': 3.*batch=\"local\""):
        step(X[:3], positions=torch.ones(3, 3, 5))

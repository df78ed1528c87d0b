"""However a batch is split, its parts add up to the dense loss and update, or the step says why they may not."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import CPU_BACKENDS, run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

NAMES = ("data", "tensor")
PLAN = {"up": ps.nn.Column(), "head": ps.nn.Row()}
CLASS_WEIGHTS = torch.tensor([1.0, 3, 0.5, 2, 1], dtype=torch.float64)


class Tagger(nn.Module):
    """`loss(logits, labels)` of logits with the classes on dim 1."""

    def __init__(self, loss=F.cross_entropy):
        super().__init__()
        self.up, self.head, self.loss = nn.Linear(3, 7), nn.Linear(7, 5), loss
        self.double()

    def forward(self, x, labels):
        logits = self.head(self.up(x).tanh()).mT
        return {"logits": logits, "loss": self.loss(logits, labels)}


def padded(lengths):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(len(lengths), 6, 3, dtype=torch.float64, generator=generator)
    labels = torch.randint(5, (len(lengths), 6), generator=generator)
    return x, labels.masked_fill(torch.arange(6) >= torch.tensor(lengths)[:, None], -100)


def dense_step(loss, batch):
    torch.manual_seed(0)
    model = Tagger(loss)
    output = model(*batch)
    output["loss"].backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return output["loss"].detach(), norm, model.state_dict(), {name: x.detach() for name, x in output.items()}


def sharded_step(_, loss, batch, shape, steps, options):
    mesh = ps.Mesh.from_shape(shape, NAMES)
    model = ps.parallelize(Tagger(loss), mesh, PLAN)
    output = ps.inference_model(model, mesh, **options)(*batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = ps.training_model(model, optimizer, mesh, max_grad_norm=0.1, accumulation_steps=steps, **options)
    assert step.grad_norm is None
    return step(*batch), step.grad_norm, ps.full_state_dict(model), output


def check(loss, lengths, shape=(3, 1), steps=2, backend="simulator", **options):
    count, batch = shape[0] * shape[1], padded(lengths)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*loss_weight")
        actual = run(sharded_step, count, loss, batch, shape, steps, options, backend=backend)
    assert_close(actual, [dense_step(loss, batch)] * count, rtol=1e-9, atol=1e-12)


def each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


LOSSES = {
    "mean": F.cross_entropy,
    "module": nn.CrossEntropyLoss(label_smoothing=0.1),
    "nll": lambda logits, labels: F.nll_loss(logits.log_softmax(1), labels),
    "shifted": lambda logits, labels: F.cross_entropy(logits[..., :-1], labels[:, 1:]),
    "another ignore_index": lambda logits, labels: F.cross_entropy(logits, labels.clamp(0), ignore_index=0),
    "class weights": lambda logits, labels: F.cross_entropy(logits, labels, CLASS_WEIGHTS),
    "selected": lambda logits, labels: F.cross_entropy(logits.mT[labels >= 0], labels[labels >= 0]),
    "scaled": lambda logits, labels: (0.5 * F.cross_entropy(logits, labels) / 3).reshape(1).squeeze(),
    "sum by count": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum(),
    "masked by hand": lambda logits, labels: (each(logits, labels) * (labels > 1)).sum() / (labels > 1).sum(),
    "mean of rows": lambda logits, labels: (each(logits, labels).sum(1) / (labels >= 0).sum(1).clamp(1)).mean(),
    "sum by rows": lambda logits, labels: each(logits, labels).sum() / len(labels),
    "a clamped count": lambda logits, labels: each(logits, labels).sum() / (labels >= 0).sum().clamp(1),
    "a clamped mask": lambda logits, labels: (each(logits, labels) * (labels > 1)).sum() / max((labels > 1).sum(), 1),
    "0 if empty": lambda logits, labels: F.cross_entropy(logits, labels) if labels.max() >= 0 else logits.sum() * 0,
    "a reciprocal": lambda logits, labels: each(logits, labels).sum() * (1 / (labels >= 0).sum().double()),
    "two divisions": lambda logits, labels: each(logits, labels).sum() / 6 / len(labels),
    "two means": lambda logits, labels: each(logits, labels).mean(0).mean(),
    "no cross-entropy": lambda logits, labels: logits.square().mean(),
    "an unused one": lambda logits, labels: (F.cross_entropy(logits, labels), logits.square().mean())[1],
}


@pytest.mark.parametrize("name", LOSSES)
def test_padded_uneven_parts_give_the_dense_step_and_outputs(name):
    check(LOSSES[name], [6, 2, 5, 0, 0, 4, 3])  # one data replica counts no label


def test_counts_that_a_model_takes_in_other_ways():
    lengths, targets = [6, 2, 5, 1, 1, 4, 3], torch.rand(5, 5, dtype=torch.float64).softmax(-1)
    check(lambda z, labels: F.cross_entropy(z, labels) * (labels >= 0).sum().item() / len(labels), lengths)
    check(lambda z, labels: F.cross_entropy(z.mT[labels >= 0], targets[labels[labels >= 0]]), lengths)
    if hasattr(F, "linear_cross_entropy"):
        check(lambda z, labels: F.linear_cross_entropy(z.mT.flatten(0, 1), targets, labels.flatten()), lengths)
    with pytest.warns(UserWarning, match="loss_weight="):  # with one row in each part, this looks like one mean
        loss, batch = lambda z, labels: sum(map(F.cross_entropy, z.mT, labels)) / len(z), padded([6, 2, 5])
        actual = run(sharded_step, 3, loss, batch, (3, 1), 1, {})
    assert_close(actual[0], dense_step(loss, batch))


@pytest.mark.parametrize("kind", [torch.tensor, int])
def test_a_sum_over_a_count_that_is_passed_in(kind):
    class Model(Tagger):
        def forward(self, x, labels, count):
            return super().forward(x, labels.long())["loss"] / count

    model, (x, labels) = Model(nn.CrossEntropyLoss(reduction="sum")), padded([6, 2, 1, 4])
    batch = x, labels.double(), kind(13)
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), ps.Mesh([0]), accumulation_steps=2)
    if kind is int:  # which cannot be told from an equal number
        with pytest.warns(UserWarning, match="loss_weight="):
            step(*batch)
    else:
        assert_close(step(*batch), model(*batch))


@pytest.mark.parametrize("rows", [3, 1])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_short_last_batch(backend, rows):
    check(F.cross_entropy, [4, 6, 1][:rows], (2, 2), 2, backend)


@pytest.mark.parametrize("shape", [(1, 3), (1, 1)])
def test_accumulation_alone(shape):
    check(F.cross_entropy, [0, 0, 5, 2, 6], shape, 3)


def masked_squares(logits, labels):
    return logits.mT[labels >= 0].square().mean()


def test_loss_weight_says_what_cannot_be_seen():
    check(masked_squares, [6, 2, 5, 0, 0, 4, 3], loss_weight=lambda x, labels: (labels >= 0).sum())


def test_the_split_cross_entropy_is_seen():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 5)

        def forward(self, x, labels):
            mesh = getattr(self.head, "mesh", 1)
            return ps.nn.cross_entropy(self.head(x), labels, mesh, vocab_size=5)

    plan = {"head": ps.nn.Vocab(gather_output=False)}
    ps.testing.assert_matches_dense(Model, padded([6, 1, 3]), 3, plan, data_replicas=2)


@pytest.mark.parametrize(
    ("loss", "loss_fn"),
    [
        (lambda logits, labels: F.cross_entropy(logits, labels) + F.cross_entropy(logits[..., 0], labels[:, 0]), None),
        (lambda logits, labels: F.cross_entropy(logits, labels) + logits.square().mean(), None),
        (lambda logits, labels: F.cross_entropy(logits, labels).exp(), None),
        (lambda logits, labels: sum(map(F.cross_entropy, logits.mT, labels)) / len(labels), None),
        (F.cross_entropy, lambda output: output["loss"]),
    ],
    ids=["two means", "another term", "not linear", "row by row", "loss_fn"],
)
@pytest.mark.parametrize("lengths", [[6, 2], [4, 4]], ids=["padded", "alike"])
def test_one_warning_where_it_cannot_know_and_it_matters(loss, loss_fn, lengths):
    model, mesh = Tagger(loss), ps.Mesh([0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, mesh, accumulation_steps=2, loss_fn=loss_fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(*padded(lengths)), step(*padded(lengths))
    assert [("loss_weight=" in str(w.message), w.filename) for w in caught] == [(True, __file__)] * (lengths == [6, 2])


def test_a_batch_without_any_label_leaves_the_weights_alone():
    def body(_):
        loss, _, state, output = sharded_step(_, LOSSES["masked by hand"], padded([0, 0, 0]), (2, 1), 1, {})
        return loss.isnan().item(), output["loss"].isnan().item(), state

    torch.manual_seed(0)
    assert_close(run(body, 2), [(True, True, Tagger().state_dict())] * 2)


@pytest.mark.parametrize("sizes", [(3, 1, 2), (4, 0, 2)], ids=str)
@pytest.mark.parametrize("steps", [1, 3])
def test_local_batches(sizes, steps):
    whole = padded([6, 2, 0, 5, 1, 3])
    loss, norm, state, output = dense_step(F.cross_entropy, whole)

    def body(group):
        own = [x.split(sizes)[group.rank // 2] for x in whole]
        return sharded_step(group, F.cross_entropy, own, (3, 2), steps, {"batch": "local"})

    outputs = [{"logits": logits, "loss": loss} for logits in output["logits"].split(sizes)]
    assert_close(run(body, 6), [(loss, norm, state, outputs[rank // 2]) for rank in range(6)])


@pytest.mark.parametrize("lengths", [[6, 1, 3], [6, 0, 3]], ids=str)
def test_reduce_gradients_with_weights(lengths):
    whole, loss = padded(lengths), LOSSES["sum by count"]  # whose gradient is NaN without labels
    torch.manual_seed(0)
    dense = Tagger(loss)
    dense(*whole)["loss"].backward()

    def body(group):
        mesh, model = ps.Mesh([0, 1, 2], ("data",)), Tagger(loss)
        x, labels = (each[group.rank, None] for each in whole)
        model(x, labels)["loss"].backward()
        for weight, words in [(-1, "0 or more, got -1"), (None, "pass one on all"), ("3", "must be a number")]:
            with pytest.raises(ps.ShardError, match=words):
                ps.reduce_gradients(model, mesh, weight=weight if group.rank == 1 else 1)
        ps.reduce_gradients(model, mesh, weight=(labels >= 0).sum())
        return [p.grad for p in model.parameters()]

    assert_close(run(body, 3), [[p.grad for p in dense.parameters()]] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo"])
def test_a_model_inside_ddp_over_the_data_axis_is_weighted_too(backend):
    whole = padded([6, 0, 3])

    def body(_):
        mesh = ps.Mesh([0, 1], ("data",))
        model = nn.parallel.DistributedDataParallel(Tagger())
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        step = ps.training_model(model, optimizer, mesh, max_grad_norm=0.1, accumulation_steps=2)
        return step(*whole), step.grad_norm, model.module.state_dict()

    assert_close(run(body, 2, backend=backend), [dense_step(F.cross_entropy, whole)[:3]] * 2)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers may hide the loss, and the step warns")
def test_a_compiled_model_is_seen_too():
    whole = padded([6, 1, 3])
    torch.manual_seed(0)
    model = torch.compile(Tagger(), backend="aot_eager")
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=1.0), ps.Mesh([0]), accumulation_steps=2)
    assert_close(step(*whole), dense_step(F.cross_entropy, whole)[0])


def test_batch_norm_gets_one_warning():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, ps.Mesh([0]), accumulation_steps=2, loss_fn=torch.mean)
    with pytest.warns(UserWarning, match="1 takes its statistics from one part") as caught:
        step(torch.randn(4, 2)), step(torch.randn(4, 2))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch": "own"}, '"global" or "local"'),
        ({"loss_weight": 3}, "must be a function"),
        ({"loss_weight": lambda x, labels: -1}, "loss_weight's result must be a count"),
        ({"loss_weight": lambda x, labels: labels}, "a tensor of one element"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ps.ShardError, match=words):
        run(sharded_step, 2, F.cross_entropy, padded([1, 2]), (2, 1), 1, options)


class Regression(nn.Linear):
    def forward(self, x, mask, count=None):
        y = super().forward(x)[..., 0] * mask
        return F.mse_loss(y, mask, reduction="sum") / (mask.sum() if count is None else count)


@pytest.mark.parametrize("count", [None, torch.tensor(13.0)], ids=["own count", "whole count"])
def test_a_summed_loss_of_any_kind_is_followed_to_its_divisor(count):
    x, labels = padded([6, 1, 4, 2, 0, 3])
    model, batch = Regression(3, 1).double(), (x, (labels >= 0).double(), count)
    loss = model(*batch)
    expected = loss.detach(), model.weight - torch.autograd.grad(loss, model.weight)[0]

    def body(_, model):
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), 1.0), ps.Mesh([0, 1, 2], ("data",)))
        return step(*batch), model.weight

    assert_close(run(body, 3, model), [expected] * 3)

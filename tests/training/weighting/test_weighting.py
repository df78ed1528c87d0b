"""However a batch is split, its parts add up to the dense loss and update, or the step says why they may not."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import CPU_BACKENDS, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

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
    "a sum": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum"),
    "a masked mean": lambda logits, labels: logits.mT[labels >= 0].square().mean(),
    "gathered by hand": lambda z, labels: (
        -(z.log_softmax(1).gather(1, labels.clamp(0)[:, None])[:, 0] * (labels >= 0)).sum() / (labels >= 0).sum()
    ),
    "a dot product": lambda z, y: each(z, y).flatten() @ (y > 1).double().flatten() / (y > 1).count_nonzero(),
    "a Python count": lambda logits, labels: each(logits, labels).sum() / max((labels >= 0).sum().item(), 1),
    "one over the rows": lambda logits, labels: 0.5 / len(labels) * each(logits, labels).sum(),
    "weights that add up to 1": lambda z, y: (each(z, y) * ((y > 1).double() / (y > 1).sum().clamp(1))).sum(),
    "divided by a Python count first": lambda z, y: (each(z, y) / max(int((y >= 0).sum()), 1)).sum(),
    "a broadcast input": lambda z, y: F.l1_loss(torch.ones(1, dtype=z.dtype), z),
    "a root": lambda logits, labels: F.cross_entropy(logits, labels).sqrt(),
    "a norm": lambda logits, labels: (logits * (labels >= 0)[:, None]).norm(),
    "row by row": lambda z, labels: sum(each(*row).sum() for row in zip(z.mT, labels)) / len(z),
    "stacked rows": lambda z, labels: torch.stack([row.square().mean() for row in z]).mean(),
    "counted in a loop": lambda z, y: sum(x.square().sum() for x in z) / sum((x >= 0).sum() for x in y).clamp(1),
    "terms of one count": lambda z, labels: F.cross_entropy(z, labels) + 0.3 * F.cross_entropy(-z, labels),
    "in place": lambda logits, labels: in_place(logits, labels),
    "a Function": lambda logits, labels: Squares.apply(logits, labels >= 0),
    "checkpointed": lambda logits, labels: checkpoint(F.cross_entropy, logits, labels, use_reentrant=True),
}
# These are exact if each replica has one part. Micro-batches would need each term's weight in advance.
SEVERAL = {
    "two means": lambda logits, labels: F.cross_entropy(logits, labels) + F.cross_entropy(logits[..., 3], labels[:, 3]),
    "another term": lambda logits, labels: F.cross_entropy(logits, labels) + logits.square().mean(),
    "a sum and a mean": lambda logits, labels: F.cross_entropy(logits, labels) + logits.square().sum(),
    "overlap by class": lambda z, y: 1 - (z.softmax(1).sum((0, 2)) / z.sigmoid().sum((0, 2))).mean(),
}


def in_place(logits, labels):
    total, terms = logits.new_zeros(()), torch.zeros(2, dtype=logits.dtype)
    terms[1] += each(-logits, labels).sum()
    terms[0] = each(logits, labels).sum()
    total += terms.sum()
    total /= (labels >= 0).sum()
    return total


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, mask):
        ctx.save_for_backward(kept := logits * mask[:, None], count := mask.double().sum().clamp(1))
        return kept.square().sum() / count

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0] / ctx.saved_tensors[1], None


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", LOSSES)
def test_padded_uneven_parts_give_the_dense_step_and_outputs(name):
    if name == "in place" and torch.__version__ < "2.1":
        pytest.skip("this torch hides indexing from the tape, and the step raises")
    check(LOSSES[name], [6, 2, 5, 0, 0, 4, 3])  # one data replica counts no label


@pytest.mark.parametrize("name", SEVERAL)
def test_terms_with_different_counts_are_exact_side_by_side_and_else_refused(name):
    check(SEVERAL[name], [6, 2, 5, 0, 0, 4, 3], steps=1)
    with pytest.raises(ps.ShardError, match="several terms.*accumulation_steps=1.*loss_weight="):
        check(SEVERAL[name], [6, 2, 5, 0, 0, 4, 3], shape=(1, 1))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: each(z, y).sum() / len(y) if y.max() >= 0 else z.sum() * 0,
        lambda z, y: each(z, y).mean() if y.max() >= 0 else z.sum() * 0,
        lambda z, y: z.square().sum() / max((y >= 0).sum(), 1),
        lambda z, y: z.square().sum() / max((y >= 0).sum().item(), 1),
    ],
)
def test_a_guard_that_leaves_out_rows_that_count_is_refused(loss):
    with pytest.raises(ps.ShardError, match="computed in different ways in different parts"):
        check(loss, [6, 2, 5, 0, 0, 4, 3])


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: each(z, y).sum(1) @ torch.full((len(z),), 1 / len(z), dtype=z.dtype),
        lambda z, y: (each(z, y).sum(1) * 0.9 ** torch.arange(len(z))).mean(),
        lambda z, y: (z / z.abs().max().item()).square().mean(),
        lambda z, y: (each(z, y) * (y == y[0, 0])).mean(),
        lambda z, y: (each(z, y) * (1 - (y > 1).double().mean().item())).mean(),
        lambda z, y: (each(z, y) * torch.tensor(y.numpy() - y.numpy().mean())).mean(),
        lambda z, y: sum(row.sum() / len(z) for row in z),
    ],
)
def test_terms_that_depend_on_other_rows_through_python_are_refused(loss):
    with pytest.raises(ps.ShardError, match="on the other rows|mix(es)? the rows"):
        check(loss, [6, 2, 5, 0, 0, 4, 3])


def test_terms_whose_counts_are_in_proportion_are_exact_in_micro_batches():
    check(SEVERAL["another term"], [4] * 7)
    check(lambda z, _: z.square().sum() + z.abs().mean(), [4] * 7)  # whose parts have 2, 1 or no rows


def random_loss(seed):
    """Reductions, masks and several terms, some of which mix the rows."""
    pick = random.Random(seed).choice
    masks = [lambda y: y >= 0, lambda y: y > 1, lambda y: y < 100]
    values = [each, each, lambda z, y: z[:, 0].square(), lambda z, y: z.logsumexp(1), lambda z, y: z[:, 1].abs()]
    values.append(lambda z, y: (z - z.mean(0))[:, 0].square())
    reductions = [
        lambda x, mask: (x * mask).sum(),
        lambda x, mask: x[mask].mean(),
        lambda x, mask: x.masked_select(mask).sum() / len(x),
        lambda x, mask: (x * mask).sum() / mask.sum(),
        lambda x, mask: (x * mask).sum() / max(mask.sum(), 1),
        lambda x, mask: (x * mask).sum() / max(mask.sum().item(), 1),
        lambda x, mask: (x * mask).sum() / (mask.double().sum() + 1e-3),
        lambda x, mask: x[mask].mean() if mask.any() else 0 * x.sum(),
        lambda x, mask: ((x * mask).sum(1) / mask.sum(1).clamp(1)).mean(),
        lambda x, mask: ((x * mask).sum(0) / mask.sum(0).clamp(1)).mean(),
        lambda x, mask: x.where(mask, torch.nan).nanmean(),
        lambda x, mask: (x * mask).mean(0).sum(),
        lambda x, mask: F.mse_loss(x[mask], x[mask].detach() / 2),
        lambda x, mask: x.max(),
        lambda x, mask: x.std(),
    ]
    outers = [lambda x: x, lambda x: x, lambda x: -0.3 * x, lambda x: (1 + x).log(), lambda x: x / (1 + x.detach())]
    terms = [list(map(pick, (outers, reductions, values, masks))) for _ in range(pick([1, 1, 1, 2, 3]))]
    return lambda z, y: sum(outer(reduce(value(z, y), mask(y))) for outer, reduce, value, mask in terms)


def outcome_of_random_loss(seed):
    pick = random.Random(-seed).choice
    lengths = [6, *(pick([0, 0, 1, 3, 6]) for _ in range(pick([1, 3, 6])))][:: pick([1, -1])]
    try:
        check(random_loss(seed), lengths, *pick([((3, 1), 1), ((2, 1), 1), ((2, 1), 2), ((1, 1), 3)]))
    except ps.ShardError as error:
        assert "cannot give the whole batch's result" in str(error)
        return "refused"
    return "dense"


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)], ids=str)
def test_random_losses_are_dense_or_refused(seeds):
    outcomes = list(map(outcome_of_random_loss, seeds))
    assert outcomes.count("dense") > len(seeds) / 3 and "refused" in outcomes  # about half are of kinds that mix


def test_counts_that_a_model_takes_in_other_ways():
    lengths, targets = [6, 2, 5, 1, 1, 4, 3], torch.rand(5, 5, dtype=torch.float64).softmax(-1)
    check(lambda z, labels: F.cross_entropy(z, labels) * (labels >= 0).sum().item() / len(labels), lengths)
    check(lambda z, labels: (each(z, labels) / len(labels)).sum(), lengths)
    check(lambda z, labels: F.cross_entropy(z.mT[labels >= 0], targets[labels[labels >= 0]]), lengths)
    if hasattr(F, "linear_cross_entropy"):
        check(lambda z, labels: F.linear_cross_entropy(z.mT.flatten(0, 1), targets, labels.flatten()), lengths)
    check(lambda z, labels: sum(map(F.cross_entropy, z.mT, labels)) / len(z), [6, 2, 5], steps=1)  # one row each


@pytest.mark.parametrize("kind", [torch.tensor, int])
def test_a_sum_over_a_count_that_is_passed_in(kind):
    class Model(Tagger):
        def forward(self, x, labels, count):
            return super().forward(x, labels.long())["loss"] / count

    model, (x, labels) = Model(nn.CrossEntropyLoss(reduction="sum")), padded([6, 2, 1, 4])
    batch = x, labels.double(), kind(13)
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), ps.Mesh([0]), accumulation_steps=2)
    assert_close(step(*batch), model(*batch))


@pytest.mark.parametrize("rows", [3, 1])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_short_last_batch(backend, rows):
    check(F.cross_entropy, [4, 6, 1][:rows], (2, 2), 2, backend)


@pytest.mark.parametrize("shape", [(1, 3), (1, 1)])
def test_accumulation_alone(shape):
    check(F.cross_entropy, [0, 0, 5, 2, 6], shape, 3)


def test_loss_weight_gives_the_weighted_mean_of_the_parts_whatever_they_mix():
    def mixes(logits, labels):
        return (logits - logits.mean(0)).square().max()

    def weighted(logits, labels):
        return sum(mixes(*part) * (part[1] >= 0).sum() for part in zip(logits.split(2), labels.split(2))) / 15

    batch, options = padded([6, 2, 0, 0, 4, 3]), {"loss_weight": lambda x, labels: (labels >= 0).sum()}
    assert_close(run(sharded_step, 3, mixes, batch, (3, 1), 1, options), [dense_step(weighted, batch)] * 3)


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


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers may hide the loss, and the step raises")
def test_a_compiled_model_is_seen_too():
    whole = padded([6, 1, 3])
    torch.manual_seed(0)
    model = torch.compile(Tagger(), backend="aot_eager")
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=1.0), ps.Mesh([0]), accumulation_steps=2)
    assert_close(step(*whole), dense_step(F.cross_entropy, whole)[0])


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

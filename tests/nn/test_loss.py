"""The loss over split logits, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from harness import CPU_BACKENDS, run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives import record
from poptorch_shard.layout.placements import chunk_sizes


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("sizes", [chunk_sizes(7, 3), chunk_sizes(5, 4), (0, 5, 1)])
def test_cross_entropy(sizes, reduction, smoothing):
    vocabulary, options = sum(sizes), {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 2}
    logits = torch.randn(2, 6, vocabulary, dtype=torch.float64, requires_grad=True)
    target = torch.arange(12).view(2, 6) % vocabulary
    loss = F.cross_entropy(logits.mT, target, **options)
    upstream = torch.randn_like(loss)
    loss.backward(upstream)

    def body(group, whole):
        own = whole.split(sizes, -1)[group.rank].requires_grad_()
        with record() as calls:
            loss = ps.nn.cross_entropy(own, target, group, vocab_size=vocabulary, **options)
            loss.backward(upstream)
        assert [call.op for call in calls] == ["all_reduce"] * 2
        return loss.detach(), own.grad

    assert_close(run(body, len(sizes), logits.detach()), [(loss, grad) for grad in logits.grad.split(sizes, -1)])


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_cross_entropy_with_smoothing_large_and_masked_logits(backend):
    def body(group):
        def loss(logits, **options):
            return ps.nn.cross_entropy(logits, torch.tensor([3]), 2, vocab_size=4, **options).item()

        logits = torch.tensor([[0.0, 1.0]]) + 2 * group.rank
        masked = logits.masked_fill(torch.tensor(group.rank == 0), -torch.inf)
        return loss(logits, label_smoothing=0.1), loss(1000 * logits, label_smoothing=0.1), loss(masked)

    assert run(body, 2, backend=backend) == [pytest.approx((0.5901897, 150, 0.3132617), rel=1e-6)] * 2


def loss(logits, target, **options):
    return lambda g: ps.nn.cross_entropy(torch.ones(logits), torch.tensor(target), g, **{"vocab_size": 6, **options})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (loss((1, 2), [6]), "target 6.*0 to 5"),
        (loss((1, 6), [0]), "local logits, not gathered"),
        (loss((1, 2), [0, 1]), "classes on dim -1"),
        (loss((1, 2), [0.5]), "class indices"),
        (loss((1, 2), [0], reduction="avg"), "'avg'"),
    ],
)
def test_bad_input_raises_on_every_replica(call, words):
    def body(group):
        with pytest.raises(ps.ShardError, match=words):
            call(group)

    run(body, 3)

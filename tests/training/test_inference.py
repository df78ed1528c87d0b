"""The data replicas' outputs are joined into the whole batch's, or refused by name."""

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


class Returns(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def evaluate(fn, rows, **options):
    return run(lambda _: ps.inference_model(Returns(fn), ps.Mesh([0, 1, 2], ("data",)), **options)(X[:rows]), 3)


@pytest.mark.parametrize("rows", [8, 6, 2])
def test_outputs_are_joined(rows):
    def fn(x):
        items = {"signs": (x[:, 0] > 0).tolist(), "names": [f"{v:.2f}" for v in x[:, 1].tolist()]}
        sums = {"sum": x.abs().sum(), "count": (x > 0).sum(), "each": x.mean(0), "hits": (x[x > -1] > 0).float().mean()}
        rows = {"flat": x.flatten(), "turned": x.T[:2], "some": x[x[:, 0] > 0], "table": X[:2] * 1}
        numbers = {**sums, **rows, "pair": [x, x.mean()], "number": x.mean().item(), "same": None, "rows": len(x)}
        return numbers, items, tuple(x[:, 0].tolist()), "kind"

    for numbers, *others in evaluate(fn, rows):
        assert_close(numbers, fn(X[:rows])[0], rtol=1.3e-6, atol=1e-7)
        assert tuple(others) == fn(X[:rows])[1:]


@pytest.mark.parametrize("rows", [6, 3, 2])
def test_constants_stay_even_if_they_are_as_long_as_a_part(rows):
    def fn(x):
        return 5, torch.tensor(7), ["cat", "dog"], (0.5, 0.25), ["one"], [0] * len(x)

    assert evaluate(fn, rows) == [fn(X[:rows])] * 3


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: (x, len(x) + 1), r"output\[1\] is a plain int that depends on the rows"),
        (lambda x: (x > 100).sum().item() + (x[-1, 0] == X[5, 0]).item(), "output (is a plain int|has no rows)"),
        (lambda x: list(x[:, :3]), "output has a tensor for each row"),
        (lambda x: list(x[:, 0]), "output has a tensor for each row"),
        (lambda x: [object() for _ in x], "output has an item for each row"),
        (lambda x: x.numpy(), "is a plain ndarray"),
        (lambda x: {"text": str(x)}, "is a plain str"),
        (lambda x: x.T.flatten(), "does not have the rows one after the other"),
        (lambda x: torch.cat([x, -x]), "does not have the rows one after the other"),
        (lambda x: x @ x.T, "depends on mm in the model, which mixes the rows"),
        (lambda x: x[0], "holds some of the rows"),
        (lambda x: x.max(), "combines the rows with max"),
        (lambda x: x.sum().item() / len(x), "differs by part"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused_by_name(fn, words):
    def body(_):
        with pytest.raises(ps.ShardError, match=words):
            ps.inference_model(Returns(fn), ps.Mesh([0, 1, 2], ("data",)))(X[:6])

    run(body, 3)


def test_an_output_that_loses_its_dim_in_a_part_of_one_row_is_refused():
    with pytest.raises(ps.ShardError, match="output has the shape"):
        evaluate(lambda x: x[:, :1].squeeze(), 4)

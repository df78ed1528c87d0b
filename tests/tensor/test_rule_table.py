"""Every function in ShardTensor's table gives dense torch's values and derivatives, however its operands are split."""

import contextlib
import math
import os
import random
import re
import warnings

import pytest
import torch
from harness import ROOT, run
from rule_cases import CASES, spread
from torch.testing import assert_close

from poptorch_shard import Mesh, Partial, Replicate, Shard, ShardTensor, shard_tensor
from poptorch_shard.tensor.dispatch import RULES

GRIDS = [(3,), (2, 2), (2, 3), (2, 2, 2), (3,), (2, 2), (1, 2)]
ROUNDS = int(os.environ.get("RULE_ROUNDS", 4 if os.environ.get("ALL_EXAMPLES") == "1" else 2))


def random_layout(rng, grid, shape):
    """Placements, mostly shards, of which many are uneven and some empty."""
    placements, blocks = [], [[extent] for extent in shape]
    for members in grid:
        dim = rng.choice([*range(len(shape))] * 3 + [Replicate(), Partial()])
        if not isinstance(dim, int):
            placements.append(dim)
            continue
        sizes = []
        for extent in blocks[dim]:
            ends = sorted(rng.randint(0, extent) for _ in range(members - 1))
            sizes += [end - start for start, end in zip([0, *ends], [*ends, extent])]
        blocks[dim] = sizes
        placements.append(Shard(dim, sizes))
    return placements


def flattened(result):
    is_nest = isinstance(result, (tuple, list)) and not isinstance(result, torch.Size)
    return [leaf for each in result for leaf in flattened(each)] if is_nest else [result]


def gathered(value):
    if not isinstance(value, ShardTensor):
        return value
    assert (value.to_local().shape, value.to_local().dtype) == (value.spec.local_shape, value.spec.tensor_meta.dtype)
    return value.full_tensor()


def memory_of(t):
    return (t.to_local() if isinstance(t, ShardTensor) else t).untyped_storage().data_ptr()


def outcome(case, leaves):
    """The results, their gradients and second derivatives under random weights, and which results are new tensors."""
    generator = torch.Generator().manual_seed(1)

    def derivative(values, power, **options):
        values = [each for each in values if getattr(each, "requires_grad", False)]
        weights = [torch.randn(each.shape, dtype=each.dtype, generator=generator) for each in values]
        values = [each if power == 1 else each * each / 2 + each for each in values]
        found = torch.autograd.grad(values, leaves, weights, allow_unused=True, **options) if values else leaves
        return [leaf.detach() * 0 if grad is None else grad for leaf, grad in zip(leaves, found)]

    results = flattened(case.fn(*leaves))
    held = {memory_of(leaf) for leaf in leaves} - {0}
    is_new = [not hasattr(each, "dtype") or memory_of(each) not in held for each in results]
    first = derivative(results, 2, create_graph=case.twice)
    second = [grad + leaf * leaf for grad, leaf in zip(first, leaves)] if case.twice else []
    return [list(map(gathered, each)) for each in (results, first, derivative(second, 1))], is_new


def check(name, grid, seed, backend="simulator"):
    case, rng = CASES[name], random.Random(f"{name} {grid} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    wholes = [torch.randn(shape, dtype=torch.float64) for shape in case.shapes]
    layouts = [random_layout(rng, grid, shape) for shape in case.shapes]
    ranks = list(range(math.prod(grid)))
    ranks = torch.tensor(ranks if rng.random() < 0.5 else rng.sample(ranks, len(ranks))).view(grid)
    expected, must_be_new = outcome(case, [whole.clone().requires_grad_() for whole in wholes])

    def body(_):
        mesh = Mesh(ranks)
        actual, is_new = outcome(case, [spread(whole, mesh, own) for whole, own in zip(wholes, layouts)])
        return [[each.detach() if torch.is_tensor(each) else each for each in part] for part in actual], is_new

    for actual, is_new in run(body, ranks.numel(), backend=backend):
        where = f"{name} of {layouts} on {ranks.tolist()}"
        for ours, theirs in zip(flattened(actual), flattened(expected)):
            if torch.is_tensor(theirs):
                assert_close(ours, theirs, equal_nan=True, msg=lambda text: f"{where}: {text}")  # noqa: B023
            else:
                assert ours == theirs, where
        assert len(flattened(actual)) == len(flattened(expected))
        assert all(ours >= theirs for ours, theirs in zip(is_new, must_be_new)), where


@pytest.mark.hypothesis  # so that `make test-slow` runs all rounds
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives(name):
    for seed in range(ROUNDS):
        check(name, GRIDS[seed % len(GRIDS)], seed)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("name", ["conv2d", "batch_norm", "roll", "tensors as indices", "attention", "masks"])
def test_on_processes(backend, name):
    check(name, (2, 2), 0, backend)


def test_the_cases_use_every_function(monkeypatch):
    used = set()

    def noting(rule):
        def serve(*args, **kwargs):
            used.add(rule.name)
            return rule.serve(*args, **kwargs)

        return rule._replace(serve=serve)

    for func, rule in RULES.items():
        monkeypatch.setitem(RULES, func, noting(rule))
    mesh = Mesh([0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in CASES.values():
            outcome(
                case._replace(twice=False), [spread(torch.randn(s).double(), mesh, [Replicate()]) for s in case.shapes]
            )
    unused = {rule.name for rule in RULES.values()} - used
    assert unused <= {"Tensor.cuda", *["autograd.backward"] * (torch.__version__ < "2.13")}


def test_the_manual_lists_the_table():
    listed = (ROOT / "docs" / "tensor-functions.md").read_text().partition("- **Elementwise")[2]
    names = {re.sub(r"^(F|Tensor|torch)\.", "", rule.name) for rule in RULES.values()}
    names = {name for name in names if not name.startswith(("operator.", "__"))}
    written = set(re.findall(r"`([\w.]+)`", listed))
    assert names <= written and (names == written or torch.__version__ < "2.13")  # an older torch lacks some


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_autocast_gives_the_dense_dtypes(device):
    narrow = torch.float16 if device == "cuda" else torch.bfloat16

    def dtypes(case, make):
        with torch.autocast(device, narrow):
            results = case.fn(*(make(torch.randn(shape).to(device, narrow)) for shape in case.shapes))
        return [getattr(each, "dtype", None) for each in flattened(results)]

    expected = {}
    for name in CASES.keys() - {"complex views"}:  # bfloat16 has no complex form
        with contextlib.suppress(RuntimeError, TypeError, AssertionError):  # where torch has no kernel for the dtype
            expected[name] = dtypes(CASES[name], lambda x: x)

    def body(_, dim):
        def split(x):
            return shard_tensor(x, Mesh([0, 1]), [Shard(dim) if x.ndim else Replicate()])

        return {name: dtypes(CASES[name], split) for name in sorted(expected)}

    assert len(expected) > len(CASES) / 2
    assert run(body, 2, 0) == run(body, 2, -1) == [expected] * 2


@pytest.mark.gpu
def test_autocast_sums_in_float32_and_indices_may_be_on_the_cpu():
    rows, mask = torch.tensor([299, 0, 7]), torch.arange(300) % 7 == 0

    def use(x):
        with torch.autocast("cuda"):
            results = [(x * 0 + 1).sum(), x[rows], x[mask], x[rows, rows]]
        x[mask] = 0
        return [gathered(each).cpu() for each in (*results, x)]

    whole = torch.randn(300, 300).half()
    actual = run(lambda _: use(shard_tensor(whole.cuda(), Mesh([0, 1, 2]), [Shard(0)])), 3)
    assert_close(actual, [use(whole.cuda())] * 3)

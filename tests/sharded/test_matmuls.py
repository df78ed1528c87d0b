"""The 27 named matmuls against dense torch, and against their plans."""

import gc
import itertools
import pickle
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import CPU_BACKENDS, HOSTS, IPUS, differentiate, differentiate_on_ipu, dtype_for, examples, run
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard import sharded
from poptorch_shard.collectives import record
from poptorch_shard.sharded import plan_matmul, product

LAYOUTS = ["".join(triple) for triple in itertools.product(("rep", "row", "col"), repeat=3)]
CORE = ["rowcolrow", "repcolcol", "colrowrep"]


def kinds(layout):
    return layout[:3], layout[3:6], layout[6:]


def shards(layout, tensors, n, rank):
    """Replica `rank`'s parts of (X, Y, out)."""
    dims = {"row": -2, "col": -1}
    return [t if kind == "rep" else t.tensor_split(n, dims[kind])[rank] for t, kind in zip(tensors, kinds(layout))]


def operands(m, k, n, batch=(), dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for shape in [(*batch, m, k), (k, n), (*batch, m, n)]]


def problem(layout, n, chunks, x, y, dy):
    """The arguments of `differentiate`, and what it should return."""
    parts = [shards(layout, (x, y, dy), n, rank) for rank in range(n)]
    whole = dy @ y.mH, x.flatten(0, -2).mH @ dy.flatten(0, -2), x @ y
    expected = [[out, dx, dw] for dx, dw, out in (shards(layout, whole, n, rank) for rank in range(n))]
    function = getattr(sharded, f"{layout}_sharded_matmul")
    return (lambda g, a, b: function(a, b, g, chunks), [p[:2] for p in parts], [p[2] for p in parts]), expected


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("layout", CORE)
@pytest.mark.parametrize(("backend", "n"), HOSTS + IPUS)
def test_core_matmuls_on_every_back_end(backend, n, layout, chunks):
    arguments, expected = problem(layout, n, chunks, *operands(2 * n, 3 * n, 5 * n, (2,), dtype_for(backend)))
    assert_close(differentiate(backend, *arguments), expected)


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("backend", "n"),
    [("shm", 3), ("gloo", 3), ("double", 3), IPUS[-2], pytest.param("nccl", 2, marks=pytest.mark.gpu)],
)
def test_all_layouts(backend, n, layout, chunks):
    arguments, expected = problem(layout, n, chunks, *operands(2 * n, 3 * n, 5 * n, (2,), dtype_for(backend)))
    assert_close(differentiate(backend, *arguments), expected)


@st.composite
def problems(draw, layout):
    n = draw(st.sampled_from([3, 2, 4, 1]))
    split = {dims[kind == "col"] for dims, kind in zip(("mk", "kn", "mn"), kinds(layout)) if kind != "rep"}
    mkn = [draw(st.sampled_from([1, 2, 3, 5, 12, 0])) * (n if dim in split else 1) for dim in "mkn"]
    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    return n, mkn, batch, draw(st.sampled_from([1, 2, 3, 7])), draw(st.sampled_from([torch.float64, torch.complex128]))


@pytest.mark.parametrize("layout", LAYOUTS)
@examples(15)
@given(data=st.data())
def test_values_derivatives_and_bytes(layout, data):
    n, mkn, batch, chunks, dtype = data.draw(problems(layout))
    whole, directions = operands(*mkn, batch, dtype), operands(*mkn, batch, dtype)

    def derivatives(matmul, tensors, directions):
        x, y, dy = leaves = [t.clone().requires_grad_() for t in tensors]
        with record() as forward:
            out = matmul(x, y)
        with record() as backward:
            first = torch.autograd.grad(out, [x, y], dy, retain_graph=True)
        graphs = torch.autograd.grad(out * out, [x, y], dy, create_graph=True)
        second = torch.autograd.grad(graphs, leaves, directions[:2])
        return [*first, out.detach()], second, [sum(call.bytes for call in calls) for calls in (forward, backward)]

    def body(g):
        own = (shards(layout, tensors, n, g.rank) for tensors in (whole, directions))
        return derivatives(lambda x, y: sharded.sharded_matmul(x, y, n, layout, chunks), *own)

    first, second, _ = derivatives(torch.matmul, whole, directions)
    plan = plan_matmul(layout, *mkn, n, batch=torch.Size(batch).numel(), dtype=dtype, num_chunks=chunks)
    with mock.patch.object(product, "_SLIGHT_ELEMENTS", data.draw(st.sampled_from([-1, 1000]))):
        results = run(body, n)
    for rank, actual in enumerate(results):
        assert_close(actual[:2], (shards(layout, first, n, rank), shards(layout, second, n, rank)))
        assert actual[2] == [plan.forward_bytes, plan.backward_bytes]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n", [3, 4])
def test_ipu_plans_give_the_traffic_of_the_recipes(layout, n):
    arguments, _ = problem(layout, n, 1, *operands(2 * n, 3 * n, 5 * n, dtype=torch.float32))
    traffic = differentiate_on_ipu("double", *arguments)[1].traffic
    plan = plan_matmul(layout, 2 * n, 3 * n, 5 * n, n, ipu=True)
    assert (4 * traffic.forward, 4 * traffic.backward) == (plan.forward_bytes, plan.backward_bytes)


def test_the_planner_moves_the_smaller_operand():
    small, gather_y = (plan_matmul("rowcolrow", 8, 768, 768, 2, num_chunks=chunks) for chunks in (1, 2))
    assert (small.strategy, gather_y.strategy) == ("rep @ col", "row @ rep")
    assert gather_y.forward_bytes == 768 * 384 * 4
    assert 50 * small.forward_bytes <= gather_y.forward_bytes
    assert 50 * small.backward_bytes <= gather_y.backward_bytes
    assert plan_matmul("rowcolrow", 2048, 2048, 2048, 4).strategy == "row @ rep"
    assert plan_matmul("rowcolrow", 8, 768, 768, 2, ipu=True).strategy == "row @ rep"
    assert plan_matmul("colrowcol", 4096, 1024, 4096, 1024).strategy == "col @ row"  # fits, however costly
    assert plan_matmul("rowcolrow", 8, 10**12, 8, 2, num_chunks=10**18).forward_bytes == 16 * 10**12
    assert plan_matmul("repreprep", 5, 7, 11, 3).strategy == "local"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_named_functions_are_ordinary(layout):
    name = f"{layout}_sharded_matmul"
    function = getattr(sharded, name)
    assert function.__name__ == name and name in sharded.__all__
    assert pickle.loads(pickle.dumps(function)) is function
    assert function.__doc__.count("/R") == 3 - layout.count("rep")


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_only_shards_are_saved(layout, chunks):
    whole = operands(6, 9, 12)

    def body(g):
        x, y, _ = (t.clone().requires_grad_() for t in shards(layout, whole, 3, g.rank))
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            sharded.sharded_matmul(x, y, 3, layout, chunks)
        assert 0 < sum(saved) <= x.numel() + y.numel()

    run(body, 3)


@pytest.mark.parametrize(
    ("layout", "needed", "ops"),
    [
        ("rowcolrow", 0, ["all_gather"] * 2),
        ("rowcolrow", 1, ["reduce_scatter"] * 2),
        ("repcolcol", 0, ["all_reduce"] * 2),
        ("repcolcol", 1, []),
        ("colrowrep", 0, []),
    ],
)
def test_unneeded_gradients_are_not_communicated(layout, needed, ops):
    arguments, expected = problem(layout, 3, 2, *operands(6, 9, 12))

    def body(g, matmul, inputs, upstream):
        leaves = [t.clone().requires_grad_(i == needed) for i, t in enumerate(inputs[g.rank])]
        out = matmul(g, *leaves)
        with record() as calls:
            out.backward(upstream[g.rank])
        assert [call.op for call in calls] == ops
        return leaves[needed].grad

    assert_close(run(body, 3, *arguments), [row[1 + needed] for row in expected])


def test_a_short_x_moves_and_not_a_large_y():
    def body(group):
        with record() as calls:
            sharded.rowcolrow_sharded_matmul(torch.ones(1, 60), torch.ones(60, 20), group)
        return calls

    assert run(body, 3)[0] == [("all_gather", 480), ("all_to_all", 160)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16][: 1 + (torch.__version__ >= "2.2")], ids=str)
def test_more_chunks_do_not_mean_more_error(dtype):
    x, y, _ = (t.to(dtype) for t in operands(12, 768, 24))

    def error(chunks):
        def body(g):
            return sharded.rowcolrow_sharded_matmul(x.chunk(3)[g.rank], y.chunk(3, 1)[g.rank], 3, chunks)

        return (torch.cat(run(body, 3)).double() - x.double() @ y.double()).norm()

    once_rounded = ((x.double() @ y.double()).to(dtype).double() - x.double() @ y.double()).norm()
    assert error(256) <= 1.01 * once_rounded


def test_without_overlap_the_gathered_operand_is_gone_before_its_gradient_is_made():
    class WholeTensors(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.alive, self.at_each_product = [], []

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.numel() == 6 * 9:
                self.alive.append(StorageWeakRef(out.untyped_storage()))
            if func.overloadpacket.__name__ == "mm":
                self.at_each_product.append(len({each.cdata for each in self.alive if not each.expired()}))
            return out

    def body(group):
        x, y = torch.randn(40, 6, requires_grad=True), torch.randn(6, 3, requires_grad=True)
        out = sharded.rowcolrow_sharded_matmul(x, y, group)
        with WholeTensors() as watcher:
            out.backward(torch.randn(40, 9))
        return watcher.at_each_product

    assert run(body, 3, backend="shm") == [[1, 1]] * 3


class Timeline(TorchDispatchMode):
    """Notes which of gloo's transfers are in flight while each matrix product runs."""

    PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")

    def __init__(self):
        super().__init__()
        self.started, self.in_flight, self.hidden, self.most_of_one_op = [], set(), set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in self.PRODUCTS:
            self.hidden |= self.in_flight
        return func(*args, **(kwargs or {}))

    def watch(self, call):
        from poptorch_shard.collectives.backends.distributed import DistributedChannel

        start = DistributedChannel._exchange

        def noting_start(channel, transfer, *others):
            index = len(self.started)
            self.started.append(transfer.op)
            self.in_flight.add(index)
            self.most_of_one_op = max(self.most_of_one_op, sum(self.started[i] == transfer.op for i in self.in_flight))
            work, result = start(channel, transfer, *others)
            # Not at `result`, which comes later: a product after the wait has hidden nothing.
            waiting = SimpleNamespace(
                wait=lambda *timeout: self.in_flight.discard(index) or work.wait(*timeout),
                is_completed=work.is_completed,
            )
            return waiting, result

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(DistributedChannel, "_exchange", noting_start)
            return call()


# For each pass: its transfers, and how many have no product to hide behind. That is so for the gather that the
# first product needs, and for the sum of the last product.
@pytest.mark.parametrize(
    ("layout", "chunks", "forward", "backward"),
    [
        ("rowcolrow", 3, ({"all_gather": 3}, 1), ({"all_gather": 3, "reduce_scatter": 3}, 0)),
        ("repcolcol", 1, ({}, 0), ({"all_reduce": 1}, 0)),
        ("repcolcol", 2, ({}, 0), ({"all_reduce": 2}, 0)),
        ("colrowrep", 2, ({"all_reduce": 2}, 1), ({}, 0)),
    ],
)
def test_transfers_start_before_the_products_that_hide_them(layout, chunks, forward, backward):
    def body(group):
        x, y = torch.randn(2, 6, requires_grad=True), torch.randn(6, 2, requires_grad=True)
        passes = Timeline(), Timeline()
        out = passes[0].watch(lambda: sharded.sharded_matmul(x, y, 2, layout, chunks))
        passes[1].watch(out.sum().backward)
        for timeline, (transfers, exposed) in zip(passes, (forward, backward)):
            assert Counter(timeline.started) == transfers and not timeline.in_flight
            assert len(timeline.started) - len(timeline.hidden) == exposed
            assert timeline.most_of_one_op <= 1  # with the chunk in use, that makes two alive

    run(body, 2, backend="gloo")


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "compile", "in place", "backward under autocast"])
@pytest.mark.parametrize("layout", CORE)
def test_modes(layout, mode):
    whole = [t.round() for t in operands(6, 9, 12, (2,), torch.float32)]
    (matmul, inputs, upstream), expected = problem(layout, 3, 2, *whole)

    def body(g):
        x, y = (t.clone().requires_grad_() for t in inputs[g.rank])
        if mode in ("no_grad", "inference_mode"):
            with getattr(torch, mode)():
                out = matmul(3, x, y)
            assert not out.requires_grad
            return [out]
        call = torch.compile(lambda a, b: matmul(3, a + 0, b) * 1, backend="aot_eager") if mode == "compile" else None
        out = call(x, y) if call else matmul(3, x, y).mul_(1)
        with torch.autocast("cpu", enabled=mode == "backward under autocast"):
            out.backward(upstream[g.rank])
        return [out.detach(), x.grad, y.grad]

    actual = run(body, 3)
    assert_close(actual, [row[: len(actual[0])] for row in expected])


@pytest.mark.parametrize(
    ("layout", "x", "y", "chunks", "words"),
    [
        ("rowcolrow", (2, 4), (5, 2), 1, r"rowcolrow_sharded_matmul of local shapes \(2, 4\) and \(5, 2\).*k=4.*k=5"),
        ("colcolcol", (2, 4), (4, 2), 1, "k=12.*k=4"),
        ("repcolrow", (4, 4), (4, 2), 1, r"repcolrow.*m=4 cannot be split equally over 3.*pad m to 6"),
        ("colrowcol", (4, 4), (4, 2), 1, "n=2 cannot be split"),
        ("repcolcol", (4, 4), (1, 4, 2), 1, r"\(1, 4, 2\).*Y exactly 2"),
        ("repcolcol", (4,), (4, 2), 1, "2 or more dims"),
        ("rowcolrow", (2, 4), (4, 2), 0, "num_chunks must be at least 1, got 0"),
        ("rowcolrow", (2, 4), (4, 2), 1.5, "num_chunks must be an int"),
        ("rowcol", (2, 4), (4, 2), 1, r"\(2, 4\).*unknown layout 'rowcol'.*'rowcolrow'"),
    ],
)
def test_bad_input(layout, x, y, chunks, words):
    with pytest.raises(ps.ShardError, match=words):
        run(lambda g: sharded.sharded_matmul(torch.ones(x), torch.ones(y), 3, layout, chunks), 3)


def test_dtypes_and_devices_must_agree():
    with pytest.raises(TypeError, match="repcolcol.*float32 but Y is torch.float64; cast"):
        sharded.repcolcol_sharded_matmul(torch.ones(2, 2), torch.ones(2, 2).double(), 1)
    with pytest.raises(ValueError, match="cpu but Y is on meta; move"):
        sharded.repcolcol_sharded_matmul(torch.ones(2, 2), torch.ones(2, 2, device="meta"), 1)


def test_a_huge_num_chunks_is_only_a_bound():
    arguments, expected = problem("rowcolrow", 3, 10**18, *operands(6, 4, 12))
    assert_close(differentiate("simulator", *arguments), expected)


@pytest.mark.parametrize(("m", "k", "n", "chunks"), [(2, 5, 6, 1), (6, 5, 2, 2), (4, 5, 6, 5), (2, 1, 2, 3)])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_rowcolrow_squeezes_no_dim(backend, m, k, n, chunks):
    x, y = torch.randn(m, k, dtype=torch.float64), torch.randn(k, n, dtype=torch.float64)

    def body(g):
        return sharded.rowcolrow_sharded_matmul(x.chunk(2)[g.rank], y.chunk(2, 1)[g.rank], 2, chunks)

    assert_close(run(body, 2, backend=backend), (x @ y).chunk(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_matches_and_does_not_leak(reentrant):
    def body(group):
        x = torch.randn(5, 8, requires_grad=True)
        up, down = (w.clone().requires_grad_() for w in torch.randn(2, 2, 8, 8)[group.rank])
        live = []

        def mlp(x):
            return sharded.colrowrep_sharded_matmul(sharded.repcolcol_sharded_matmul(x, up, 2).tanh(), down, 2)

        plain = torch.autograd.grad(mlp(x).square().sum(), [x, up, down])
        for step in range(1, 21):
            x.grad = up.grad = down.grad = None
            checkpoint(mlp, x, use_reentrant=reentrant).square().sum().backward()
            assert_close([x.grad, up.grad, down.grad], list(plain), rtol=0, atol=0)
            if step in (2, 20):
                gc.collect()
                live.append(sum(t.numel() * t.element_size() for t in gc.get_objects() if type(t) is torch.Tensor))
        return live

    assert all(early == late for early, late in run(body, 2, backend="shm"))


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("layout", ["rowcolrow", "repcolcol", "colrowrep"])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_autocast_gives_dense_dtypes(backend, layout, chunks):
    x, y, dy = (torch.randint(-3, 4, shape).float() for shape in [(4, 6), (6, 8), (4, 8)])  # exact in bfloat16

    def cut(t, kind, rank):
        return t if kind == "rep" else t.chunk(2, -2 if kind == "row" else -1)[rank]

    def body(g):
        a, b = cut(x, layout[:3], g.rank).clone().requires_grad_(), cut(y, layout[3:6], g.rank).clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            out = sharded.sharded_matmul(a, b, 2, layout, chunks)
        out.backward(cut(dy, layout[6:], g.rank).bfloat16())
        return out.detach(), a.grad, b.grad

    whole = [((x @ y).bfloat16(), layout[6:]), (dy @ y.T, layout[:3]), (x.T @ dy, layout[3:6])]
    assert_close(run(body, 2, backend=backend), [[cut(*pair, r) for pair in whole] for r in range(2)], rtol=0, atol=0)

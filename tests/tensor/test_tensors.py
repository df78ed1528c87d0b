"""ShardTensor against dense torch."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from harness import CPU_BACKENDS, IPUS, SLOW_GLOO, SLOW_SHM, differentiate, examples, needs_cuda_build, run
from hypothesis import given
from hypothesis import strategies as st
from rule_cases import spread
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import Mesh, Partial, Replicate, Shard, ShardTensor, shard_tensor
from poptorch_shard.collectives import record

needs_dtensor = pytest.mark.skipif(torch.__version__ < "2.5", reason="DTensor is public from torch 2.5")


@st.composite
def grids(draw):
    shape = draw(st.sampled_from([(3,), (2, 2), (2, 3), (2,), (1, 3), (2, 2, 2)]))
    return torch.tensor(draw(st.permutations(range(math.prod(shape))))).view(shape)


@st.composite
def layouts(draw, grid, shape):
    placements, blocks = [], [[extent] for extent in shape]
    for members in grid.shape:
        dim = draw(st.sampled_from([*range(len(shape)), *range(len(shape)), "R", "P"]))
        if isinstance(dim, str):
            placements.append(Replicate() if dim == "R" else Partial())
            continue
        uneven, sizes = draw(st.booleans()), []
        for extent in blocks[dim]:
            even = [min(extent, -(-extent // members) * i) for i in range(1, members)]
            ends = sorted(draw(st.integers(0, extent)) for _ in range(members - 1)) if uneven else even
            sizes += [end - start for start, end in zip([0, *ends], [*ends, extent])]
        blocks[dim] = sizes
        placements.append(Shard(dim, sizes if uneven else None))
    return placements


def check(fn, grid, shapes, placements, backend="simulator"):
    """`fn` of ShardTensors has the value, gradients and second derivatives that it has of whole tensors."""
    wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    directions = [torch.randn_like(whole) for whole in wholes]
    out = fn(*wholes)
    upstream = torch.randn_like(out)
    grads = torch.autograd.grad(out * out * out, wholes, upstream, create_graph=True)
    seconds = torch.autograd.grad(grads, wholes, directions)

    def body(_, wholes, out, grads, seconds):
        mesh = Mesh(grid)
        leaves = [spread(whole, mesh, own) for whole, own in zip(wholes, placements)]
        result = fn(*leaves)
        assert (result.shape, result.to_local().shape) == (out.shape, result.spec.local_shape)
        assert_close(result.full_tensor(), out)
        local = [leaf.to_local() for leaf in leaves]
        first = torch.autograd.grad(result.full_tensor() ** 3, local, upstream, create_graph=True)
        blocks = [leaf.spec.local_slices() for leaf in leaves]
        assert_close(first, [grad[block] for grad, block in zip(grads, blocks)])
        # A Partial's gradient is replicated, so the direction that it is paired with is again a Partial.
        own = [spread(v, mesh, layout).to_local().detach() for v, layout in zip(directions, placements)]
        second = torch.autograd.grad(first, local, own)
        assert_close(second, [grad[block] for grad, block in zip(seconds, blocks)])

    run(body, grid.numel(), wholes, out.detach(), [grad.detach() for grad in grads], seconds, backend=backend)


SHAPES = st.lists(st.sampled_from([5, 1, 4, 7, 0]), min_size=0, max_size=3)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@examples(50)
@given(data=st.data())
def test_redistribute(backend, data):
    on_processes = st.sampled_from([torch.tensor([[3, 0], [1, 2]]), torch.tensor([2, 0, 1])])
    grid, shape = data.draw(grids() if backend == "simulator" else on_processes), data.draw(SHAPES)
    source, target = data.draw(layouts(grid, shape)), data.draw(layouts(grid, shape))
    check(lambda t: t if torch.is_tensor(t) else t.redistribute(target), grid, [shape], [source], backend)


MATMULS = [((5, 4), (4, 7)), ((3, 5, 4), (4, 7)), ((1, 7), (7, 1)), ((4,), (4, 5)), ((5, 4), (4,)), ((4,), (4,))]
MATMULS += [((3, 5, 4), (3, 4, 2)), ((2, 1, 5, 4), (3, 4, 2)), ((40, 3), (3, 2)), ((2, 30), (30, 2))]


@examples(120)
@given(data=st.data())
def test_matmul(data):
    grid, shapes = data.draw(grids()), data.draw(st.sampled_from(MATMULS))
    check(torch.matmul, grid, shapes, [data.draw(layouts(grid, shape)) for shape in shapes])


BINARY = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b, alpha=2),
    lambda a, b: a * b,
    lambda a, b: a / (b * b + 1),
    lambda a, b: (2 - a) * 3 - -b / 4,
    torch.maximum,
]


@examples(100)
@given(data=st.data())
def test_arithmetic_broadcasts(data):
    pairs = [((5, 4), (5, 4)), ((5, 4), (4,)), ((5, 1), (1, 4)), ((), (3, 5)), ((1, 4), (3, 5, 4))]
    grid, shapes = data.draw(grids()), data.draw(st.sampled_from(pairs))
    check(data.draw(st.sampled_from(BINARY)), grid, shapes, [data.draw(layouts(grid, shape)) for shape in shapes])


UNARY = {
    "activations": lambda t: F.gelu(t) + F.relu(t) * torch.tanh(t) + F.silu(t).sigmoid() + F.leaky_relu(t, 0.3),
    "scalars": lambda t: 1 / (t**2 + 1) + numpy.float64(2) * t + torch.tensor(3.0) * t + 10,
    "sum": lambda t: t.sum() + 10,
    "sum of a dim": lambda t: torch.sum(t, -1) * t.sum((0, 2), keepdim=True).sum(0).T,
    "mean": lambda t: t.mean(1) + torch.mean(t) + t.mean(dim=1, keepdim=True).mean(1),
    "transposes": lambda t: torch.transpose(t, 0, -1).transpose(0, 1),
    "softmax": lambda t: F.softmax(t, dim=1) + t.log_softmax(-1),
    "linear": lambda t: F.linear(t, t.sum(0), t.sum((0, 2))),
}


@pytest.mark.parametrize("name", UNARY)
@examples(10)
@given(data=st.data())
def test_operations(name, data):
    grid = data.draw(grids())
    check(UNARY[name], grid, [(2, 5, 4)], [data.draw(layouts(grid, (2, 5, 4)))])


@examples(40)
@given(data=st.data())
def test_scattering_and_from_local_agree_with_the_spec(data):
    grid, shape = data.draw(grids()), data.draw(SHAPES)
    placements, src = data.draw(layouts(grid, shape)), data.draw(st.integers(0, grid.numel() - 1))
    whole = torch.randn(shape)

    def body(group):
        mesh = Mesh(grid)
        t = shard_tensor(whole if group.rank == mesh.ranks[src] else None, mesh, placements, src=src)
        holds = not any(mesh.get_coordinate()[axis] for axis in t.spec.sums)
        assert_close(t.to_local(), whole[t.spec.local_slices()] * holds)
        assert t.spec.local_slices() == t.spec.local_slices(group.rank)
        bare = [Shard(p.dim) if p.is_shard() else p for p in placements]
        assert ShardTensor.from_local(t.to_local(), mesh, bare).spec == t.spec
        with record() as calls:
            given = ShardTensor.from_local(t.to_local(), mesh, placements, t.spec.sharding_shapes(), shape)
            repr(given)
        assert given.spec == t.spec and not calls

    run(body, grid.numel())


@pytest.mark.parametrize(
    ("source", "target", "ops"),
    [
        ([Shard(0)], [Shard(1)], ["all_to_all"]),
        ([Shard(0, (1, 1, 4))], [Shard(0)], ["all_to_all"]),
        ([Partial()], [Shard(1)], ["reduce_scatter"]),
        ([Partial()], [Replicate()], ["all_reduce"]),
        ([Shard(0)], [Replicate()], ["all_gather"]),
        ([Replicate()], [Shard(0)], []),
        ([Replicate()], [Partial()], []),
        ([Shard(0)], [Partial()], []),
    ],
    ids=str,
)
def test_redistribute_takes_the_cheapest_collective(source, target, ops):
    def body(_):
        t = shard_tensor(torch.ones(6, 5), Mesh([0, 1, 2]), source)
        with record() as calls:
            t.redistribute(target)
        return [call.op for call in calls]

    assert run(body, 3) == [ops] * 3


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ([Shard(0), Shard(1)], [Shard(1), Shard(0)], [("all_to_all", 24)]),
        ([Shard(0), Shard(0)], [Shard(1), Shard(1)], [("all_to_all", 20)]),
        ([Replicate(), Shard(0)], [Shard(0), Shard(0)], [("all_to_all", 24)]),
        ([Partial(), Shard(0)], [Shard(0), Shard(0)], [("reduce_scatter", 24), ("all_to_all", 24)]),
        ([Shard(0), Shard(0)], [Replicate(), Shard(0)], [("all_to_all", 24), ("all_gather", 24)]),
        ([Shard(0), Shard(1)], [Partial(), Replicate()], [("all_gather", 48)]),
    ],
    ids=str,
)
def test_elements_received_on_a_2d_mesh(source, target, expected):
    def body(_):
        t = shard_tensor(torch.ones(12, 12), Mesh.from_shape((2, 3)), source)
        with record() as calls:
            t.redistribute(target)
        return [(op, size // 4) for op, size in calls]

    assert run(body, 6)[2] == expected


@examples(60)
@given(data=st.data())
def test_shard_to_shard_receives_just_what_is_missing(data):
    grid, shape = data.draw(grids()), (5, 7, 4)
    split = layouts(grid, shape).filter(lambda placements: all(p.is_shard() for p in placements))
    source, target = data.draw(split), data.draw(split)

    def body(_):
        t = shard_tensor(torch.arange(math.prod(shape)).view(shape), Mesh(grid), source, src=None)
        with record() as calls:
            moved = t.redistribute(target)
        missing = int((~torch.isin(moved.to_local(), t.to_local())).sum())
        assert calls == [("all_to_all", 8 * missing)] or not (calls or missing)

    run(body, grid.numel())


@pytest.mark.parametrize("backend", ["simulator", SLOW_SHM, SLOW_GLOO])
@pytest.mark.parametrize("shape", [(5, 3), (1500, 1501)])
def test_axes_swap_dims_on_a_mesh_of_some_replicas(backend, shape):
    early = Mesh([[4, 0], [1, 3]])

    def body(_):
        whole = torch.arange(math.prod(shape)).view(shape)
        for mesh in (early, Mesh([[2, 1], [0, 4]])):
            t = shard_tensor(whole, mesh, [Shard(0), Shard(1, (1, shape[1] - 1))], src=None)
            moved = t.redistribute([Shard(1), Shard(0)])
            assert torch.equal(moved.to_local().flatten(), whole[moved.spec.local_slices()].flatten())

    run(body, 5, backend=backend)


@needs_dtensor
def test_axes_swap_dims_on_device_meshes():
    def body(_):
        whole, ops = torch.arange(15).view(5, 3), []
        cube = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))
        for mesh in (cube["a", "c"], cube["b", "c"]):
            t = shard_tensor(whole, mesh, [Shard(0), Shard(1)], src=None)
            with record() as calls:
                moved = t.redistribute([Shard(1), Shard(0)])
            assert_close(moved.to_local(), whole[moved.spec.local_slices()])
            ops.append([call.op for call in calls])
        return ops

    assert run(body, 4, backend="gloo") == [[["all_to_all"], ["all_gather", "all_to_all"]]] * 4


def test_matmul_moves_the_smaller_operand_and_nothing_that_fits():
    def body(_):
        mesh = Mesh([0, 1, 2])
        x, y = shard_tensor(torch.ones(3, 60), mesh, [Shard(0)]), shard_tensor(torch.ones(60, 90), mesh, [Shard(1)])
        z = shard_tensor(torch.ones(90, 4), mesh, [Shard(0)])
        with record() as calls:
            out = x @ y @ z
        return out.placements, calls

    assert run(body, 3)[0] == ((Partial(),), [("all_gather", 480)])


def test_paddles_example():
    def body(_):
        mesh = Mesh([[2, 4, 5], [0, 1, 3]], names=("x", "y"))
        return shard_tensor([[1, 2, 3], [5, 6, 7]], mesh, [Shard(0), Shard(1)]).to_local().item()

    assert run(body, 6) == [5, 6, 1, 7, 2, 3]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_uneven_and_empty_shards(backend):
    def body(group):
        mesh = Mesh.from_shape((-1,))
        t = ShardTensor.from_local(torch.ones(2, 2 + group.rank), mesh, [Shard(1)])
        given = ShardTensor.from_local(t.to_local(), mesh, [Shard(1)], {0: [(2, 2), (2, 3), (2, 4), (2, 5)]})
        assert given.spec == t.spec
        rows = shard_tensor(torch.ones(5, 10), mesh, [Shard(0)]).full_tensor()
        return t.shape, t.spec.offsets(0), rows.shape, shard_tensor([[0.0, 1, 2, 3]], mesh, [Shard(0)]).mean().item()

    assert run(body, 4, backend=backend) == [((2, 14), offset, (5, 10), 1.5) for offset in (0, 2, 5, 9)]


def test_a_partial_is_never_taken_for_complete():
    def body(_):
        mesh = Mesh([0, 1])
        total = shard_tensor(list(range(10)), mesh, [Shard(0)]).sum()
        halves = ShardTensor.from_local(torch.tensor(0.5), mesh, [Partial()])
        zeros = shard_tensor(2.0, mesh, [Partial()])
        return (total + 10).item(), total.item(), halves.to(torch.int64).item(), (zeros * math.inf).item()

    assert run(body, 2) == [(55, 45, 1, math.inf)] * 2


def test_narrow_floats_are_summed_in_float32():
    def body(_):
        cases = [([6e4, 6e4, -6e4, -6e4], torch.float16), ([256, 1, -256, 0], torch.bfloat16)]
        sums = [shard_tensor(data, Mesh([0, 1]), [Shard(0)], dtype).sum(numpy.int64(0)) for data, dtype in cases]
        return [(total.item(), total.dtype) for total in sums]

    assert run(body, 2) == [[(0, torch.float16), (1, torch.bfloat16)]] * 2


def test_in_place_operators():
    def body(_):
        mesh = Mesh([0, 1])
        leaf = alias = shard_tensor([1.0, 2, 3], mesh, [Shard(0)], requires_grad=True)
        product = leaf + 0
        product *= leaf
        product.sum().backward()
        with pytest.raises(ps.ShardError, match="no_grad"):
            alias -= 1
        with torch.no_grad():
            alias -= 0.25 * leaf.grad.redistribute([Replicate()])
        return leaf.full_tensor().tolist(), leaf.requires_grad, f"{abs(-leaf).sum():.1f}", leaf.size(0)

    assert run(body, 2) == [([0.5, 1, 1.5], True, "3.0", 3)] * 2


def test_moving_between_meshes_and_a_line_taken_before_the_start():
    early = Mesh.from_shape((2, 2), ("a", "b"))["b"]

    def body(_):
        held = shard_tensor([1, 2, 3], Mesh([3, 1]), [Shard(0)])
        with pytest.raises(ps.ShardError, match="no member of Mesh"):
            shard_tensor(held, Mesh([0, 2]), [Shard(0)])
        line = Mesh.from_shape((2, 2), ("a", "b"))["b"]
        total = shard_tensor([1, 2], early, [Shard(0)]) + shard_tensor([1, 2], line, [Shard(0)])
        moved = shard_tensor(held, Mesh([0, 1, 2]), [Shard(0)])
        return moved.shape, moved.to_local().tolist(), total.full_tensor().tolist()

    assert run(body, 4) == [((3,), block, [2, 4]) for block in ([1], [2], [3], [])]


def test_backward_and_grad():
    whole, upstream = torch.randn(5, 4), torch.randn(5, 4)

    def body(_):
        mesh = Mesh([2, 0, 1])
        t, p = (shard_tensor(whole, mesh, [placement], requires_grad=True) for placement in (Shard(1), Partial()))
        assert t.is_leaf and t.grad is None and not t.detach().requires_grad
        (t * t + p).backward(shard_tensor(upstream, mesh, [Shard(0)]))
        assert (t.grad.placements, p.grad.placements) == ((Shard(1),), (Replicate(),))
        assert_close([t.grad.full_tensor(), p.grad.full_tensor()], [2 * whole * upstream, upstream])
        t.grad = None
        t.mean().backward()
        assert_close(t.grad.full_tensor(), torch.full((5, 4), 0.05))
        r = shard_tensor(1.0, mesh, [Replicate()], requires_grad=True)
        (r.to_local(grad_placements=[Partial()]) * (mesh.rank + 1)).backward()
        return r.grad.item()

    assert run(body, 3) == [6] * 3


@pytest.mark.parametrize(
    ("data", "options", "dtype"),
    [
        (1.5, {}, torch.float32),
        ((1, 2), {}, torch.int64),
        ([True], {}, torch.bool),
        (numpy.arange(3.0)[::-1], {}, torch.float64),
        ([1], {"dtype": "bfloat16"}, torch.bfloat16),
        ([1], {"dtype": numpy.float16}, torch.float16),
        ([1], {"dtype": numpy.dtype("int32"), "device": "cpu"}, torch.int32),
        (torch.ones(2, requires_grad=True), {"dtype": torch.float64}, torch.float64),
    ],
)
@pytest.mark.parametrize("src", [0, None])
def test_kinds_of_data(data, options, dtype, src):
    def body(_):
        t = shard_tensor(data, Mesh([0, 1]), [Replicate()], **options, src=src)
        again = shard_tensor(t, Mesh([1, 0]), [Partial()], src=src)
        assert t.is_leaf and again.is_leaf and t.requires_grad == again.requires_grad == torch.is_tensor(data)
        return again.dtype, again.full_tensor().tolist()

    assert run(body, 2) == [(dtype, numpy.array(data.tolist() if torch.is_tensor(data) else data).tolist())] * 2


@pytest.mark.gpu
@needs_cuda_build
def test_paddles_device_names():
    assert shard_tensor([1.0], Mesh([0]), [Replicate()], device="gpu:0").device == torch.device("cuda:0")
    assert shard_tensor([1.0], Mesh([0]), [Replicate()], device="gpu_pinned").to_local().is_pinned()


@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_replicas_outside_the_mesh_get_empty_tensors(backend):
    def body(group):
        t = shard_tensor([1, 2, 3], Mesh([2, 0]), [Shard(0)])
        if group.rank == 1:
            with pytest.raises(ps.ShardError, match="replica 1 is not in"):
                t + t
        return t.shape, t.to_local().tolist(), t.full_tensor().tolist()

    assert run(body, 3, backend=backend) == [((3,), [3], [1, 2, 3]), ((3,), [], []), ((3,), [1, 2], [1, 2, 3])]


@pytest.mark.parametrize(
    ("backend", "shape"), [("double", (3,)), ("double", (2, 3)), pytest.param("sdk", (2, 2), marks=IPUS[-1].marks)]
)
@examples(8)
@given(data=st.data())
def test_even_layouts_on_the_ipu(backend, shape, data):
    kinds = st.sampled_from([Shard(0), Shard(1), Replicate(), Partial()])
    held = [[data.draw(kinds) for _ in shape] for _ in range(3)]
    mesh, sizes = Mesh.from_shape(shape), [(12, 24), (24, 36)]

    def fn(_, x, y):
        x, y = (ShardTensor.from_local(local, mesh, own) for local, own in zip((x, y), held))
        return (torch.tanh(x @ y * 0.1) - y.mean(0)).redistribute(held[2]).full_tensor()

    def blocks(_):
        return [spread(torch.randn(size), mesh, own).to_local().detach() for size, own in zip(sizes, held)]

    inputs, upstream = run(blocks, mesh.size()), [torch.randn(12, 36)] * mesh.size()
    assert_close(differentiate(backend, fn, inputs, upstream), differentiate("simulator", fn, inputs, upstream))


@needs_dtensor
@pytest.mark.parametrize(
    "placements",
    [
        [Shard(0), Shard(1)],
        [Shard(0), Shard(0)],
        [Replicate(), Shard(1)],
        [Partial(), Shard(0)],
        [Shard(1, (0, 3)), Partial()],
    ],
    ids=str,
)
def test_dtensor_interop(placements):
    whole, upstream = torch.randn(5, 3), torch.randn(5, 3)

    def body(_):
        from torch.distributed import tensor as theirs

        mesh = Mesh.from_shape((2, 2), ("a", "b"))
        t = shard_tensor(whole, mesh, placements, requires_grad=True)
        d = t.to_dtensor()
        if not t.spec.sums:
            assert_close(t.to_local(), theirs.distribute_tensor(whole, d.device_mesh, d.placements).to_local())
            assert d.to_local().data_ptr() == t.to_local().data_ptr()
        back = ShardTensor.from_dtensor(d * 2)
        assert back.mesh == mesh == Mesh.from_device_mesh(mesh.to_device_mesh())
        assert_close([d.full_tensor(), back.full_tensor()], [whole, 2 * whole])
        ((d.full_tensor() + back.full_tensor()) * upstream).sum().backward()
        assert_close(t.grad.full_tensor(), 3 * upstream)

    run(body, 4, backend="gloo")


@needs_dtensor
def test_device_meshes_serve_as_groups_and_meshes():
    def body(group):
        theirs = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        total = ps.collectives.all_reduce_cross_replica_sum(torch.tensor(group.rank), theirs["a"])
        t = shard_tensor([1.0, 2.0, 3.0], theirs["b"], [Shard(0)])
        ours = shard_tensor([1.0, 2.0, 3.0], Mesh.from_shape((2, 2), ("a", "b"))["a"], [Shard(0)])
        with pytest.raises(ps.ShardError, match="ranks ascend"):
            shard_tensor([1], Mesh([1, 0, 2, 3]), [Shard(0)]).to_dtensor()
        unordered = torch.distributed.device_mesh.DeviceMesh("cpu", [1, 0, 3, 2])
        d = torch.distributed.tensor.distribute_tensor(
            torch.arange(8.0), unordered, [torch.distributed.tensor.Shard(0)]
        )
        with pytest.raises(ps.ShardError, match="ranks ascend"):
            ShardTensor.from_dtensor(d)
        assert shard_tensor(d, Mesh([0, 1, 2, 3]), [Shard(0)]).full_tensor().tolist() == list(range(8))
        return total.item(), t.mesh.ranks, t.sum().item(), ours.to_dtensor().full_tensor().tolist()

    assert run(body, 4, backend="gloo") == [
        (2 + r % 2 * 2, (r // 2 * 2, r // 2 * 2 + 1), 6, [1, 2, 3]) for r in range(4)
    ]


def local(shape, placements=(Shard(0), Shard(1)), *mode):  # noqa: B008
    return lambda mesh, rank: ShardTensor.from_local(torch.ones(shape(rank)), mesh, placements, *mode)


def of(use):
    return lambda mesh, rank: use(shard_tensor(torch.ones(4, 6), mesh, [Shard(0), Replicate()]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (local(lambda r: (2, 2), [Shard(0)]), "needs 2 placement"),
        (local(lambda r: (2,)), "dim 1 is out of range"),
        (local(lambda r: (2, 2) + (1,) * (r == 3)), "replica 3: from_local of a 3-d"),
        (local(lambda r: (2, 2, 1 + (r == 3))), "no grid.*along dim 2"),
        (local(lambda r: (2, 2 + (r == 3))), "no grid.*replica 1 has size 2 and replica 3 has 3"),
        (local(lambda r: (2, 2), [Shard(0), Shard(1)], "guess"), "'infer', 'chunk' or a dict.*'guess'"),
        (local(lambda r: (2, 2), [Shard(0), Shard(1)], "chunk"), "needs global_shape"),
        (local(lambda r: (2, 2), [Shard(0), Shard(1)], "chunk", (6, 6)), r"block of shape \(3, 3\)"),
        (local(lambda r: (2, 2), [Shard(0), Shard(1)], "infer", (6, 6)), r"make up shape \(4, 4\)"),
        (local(lambda r: (2, 2), [Shard(0), Shard(1)], {}), "needs its 2 members"),
        (local(lambda r: (2, 2), [Shard(0), Replicate()], {0: [(2, 2), (2, 3)]}), "correct them"),
        (local(lambda r: (2,), [Shard(0), Shard(0)], {0: [(2,)] * 2, 1: [(2,)] * 2}), "split twice"),
        (lambda mesh, r: shard_tensor([[1], [2, 3]] if r == 0 else 1, mesh, [Replicate()] * 2), "rectangular"),
        (lambda mesh, r: shard_tensor([[1]], mesh, [Shard(r // 3), Replicate()]), "disagree"),
        (lambda mesh, r: shard_tensor(1, mesh, [Replicate()] * 2, dtype="float33"), "unknown dtype"),
        (lambda mesh, r: shard_tensor(1, mesh, [Replicate()] * 2, device="tpu9"), "unknown device"),
        (lambda mesh, r: shard_tensor(1, mesh, [Replicate()] * 2, requires_grad=True), "cannot require grad"),
        (lambda mesh, r: shard_tensor(1, mesh, [Replicate()] * 2, src=4), "use 0 to 3"),
        (of(lambda t: t + shard_tensor(1, Mesh([0, 1, 2, 3]), [Replicate()])), "different meshes"),
        (of(lambda t: t + t.T), r"\(4, 6\) and \(6, 4\) do not broadcast"),
        (of(lambda t: t @ t), "inner dims"),
        (of(lambda t: t @ t.T.to(torch.float64)), "cast one"),
        (of(lambda t: t + torch.ones(2, 6)), "the whole tensors' shapes"),
        (of(torch.linalg.svd), r"torch's linalg_svd; call it on full_tensor\(\), which gives[^(]*$"),
        (of(numpy.asarray), "does not support"),
        (
            lambda mesh, r: ShardTensor.from_local(torch.ones(1, requires_grad=r > 0), mesh, [Shard(0)] * 2),
            "requires grad",
        ),
        (of(lambda t: t.item()), "one element"),
        (of(lambda t: t.backward()), "needs a gradient"),
        (of(lambda t: t.to_local([Replicate(), Replicate()])), "another shape"),
        (of(lambda t: t.to_dtensor()), "simulator"),
    ],
)
def test_bad_input_raises_on_every_replica(call, words):
    def body(group):
        with pytest.raises(ps.ShardError, match=words):
            call(Mesh.from_shape((2, 2)), group.rank)

    run(body, 4)

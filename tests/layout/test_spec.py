"""Meshes, placements and specs as plain values."""

import copy
import pickle

import pytest
import torch
from harness import python, run

import poptorch_shard as ps
from poptorch_shard import Mesh, Partial, Replicate, Shard, ShardSpec


def meta(*shape):
    return ps.TensorMeta(shape, torch.empty(shape).stride(), torch.float32)


def test_a_mesh_is_a_value_without_replicas():
    mesh = Mesh([[2, 4, 5], [0, 1, 3]], names=("x", "y"))
    assert (mesh.ndim, mesh.shape, mesh.names, mesh.size(), mesh.size("y"), mesh.size(0)) == (
        2,
        (2, 3),
        ("x", "y"),
        6,
        3,
        2,
    )
    assert mesh.get_coordinate() is None and mesh["y"] == Mesh([2, 4, 5], ("y",)) and mesh.get_group("x").size == 2
    assert mesh == eval(repr(mesh)) == pickle.loads(pickle.dumps(mesh)) == copy.deepcopy(mesh)
    assert len({mesh, Mesh(torch.tensor([[2, 4, 5], [0, 1, 3]]), ("x", "y")), Mesh.from_shape((2, 3), ("x", "y"))}) == 2
    assert Mesh.from_shape((32, 32)).size() == 1024
    with pytest.raises(ps.ShardError, match="no replicas are running"):
        mesh.get_local_rank("x")


@pytest.mark.parametrize("made_outside", [False, True])
def test_a_mesh_among_replicas(made_outside):
    def make():
        return Mesh([[2, 4, 5], [0, 1, 3]], names=("x", "y"))

    outside = make()

    def body(group):
        mesh = outside if made_outside else make()
        assert Mesh.from_shape((-1, 1)).shape == (7, 1)
        if mesh.get_coordinate() is None:
            with pytest.raises(ps.ShardError, match="replica 6 is not in Mesh"):
                mesh.get_group("x")
            return None
        assert mesh.get_coordinate() == (mesh["x"].rank, mesh.get_local_rank("y"))
        line = ps.collectives.all_gather_cross_replica(torch.tensor(group.rank), mesh["y"])
        return mesh.get_coordinate(), mesh["x"].ranks, line.tolist()

    results = run(body, 7)
    assert results[4] == ((0, 1), (4, 1), [2, 4, 5]) and results[0] == ((1, 0), (2, 0), [0, 1, 3])
    assert results[6] is None


def test_placements():
    assert Shard(1).is_shard() and Shard(1).is_shard(1) and not Shard(1).is_shard(0) and not Partial().is_shard()
    assert Replicate().is_replicate() and Partial().is_partial() and not Shard(0).is_replicate()
    assert Shard(0, [1, 2]) == Shard(0, (1, 2)) != Shard(0) and Replicate() != Partial()


def test_torch_placements_are_accepted():
    theirs = pytest.importorskip("torch.distributed._tensor")
    assert ShardSpec(Mesh([[0, 1]]), [theirs.Shard(1), theirs.Replicate()]).placements == (Shard(1), Replicate())
    if hasattr(theirs, "Partial"):
        assert ShardSpec(Mesh([0]), [theirs.Partial()]).sums == [0]
        with pytest.raises(ps.ShardError, match="no counterpart"):
            ShardSpec(Mesh([0]), [theirs.Partial("max")])


def test_spec_queries():
    mesh = Mesh.from_shape((2, 4))
    spec = ShardSpec(mesh, [Shard(1), Shard(0)], meta(18, 20, 30))
    assert (spec.num_shards, spec.num_shards_map, spec.dim_map, spec.sums) == (8, [4, 2, 1], [1, 0, -1], [])
    assert (spec.shape, spec.stride, spec.ndim, spec.device_mesh) == ((18, 20, 30), (600, 30, 1), 3, mesh)
    assert spec.is_sharded() and not spec.is_replicated()
    assert spec.local_slices(7) == (slice(15, 18), slice(10, 20), slice(0, 30))
    assert spec == ShardSpec.from_dim_map(mesh, [1, 0, -1], [], meta(18, 20, 30))
    assert ShardSpec.from_dim_map(mesh, [-1, 1], [0]).placements == (Partial(), Shard(1))
    assert spec.shallow_copy_with_tensor_meta(meta(8, 2)).local_shape == (2, 1)
    assert str(ShardSpec(Mesh([0, 1]), [Shard(-2)], meta(2, 3))) == "Spec(S(0) on (2, 3))"
    with pytest.raises(AttributeError, match="frozen"):
        spec.placements = ()


def test_shapes_and_offsets_of_a_dim_split_twice():
    def body(_):
        mesh = Mesh.from_shape((2, 2))
        spec = ShardSpec(mesh, [Shard(0), Shard(0)], meta(5))
        assert spec.sharding_shapes() == ps.compute_sharding_shapes_from_chunking_global_shape(
            mesh, spec.placements, (5,)
        )
        assert sum(spec.offsets()) == spec.local_slices()[0].start
        return spec.local_shape, spec.offsets(), spec.sharding_shapes(1)

    first, second = ((2,), (1,)), ((1,), (1,))
    assert run(body, 4) == [
        ((2,), (0, 0), first),
        ((1,), (0, 2), first),
        ((1,), (3, 0), second),
        ((1,), (3, 1), second),
    ]


@pytest.mark.slow
def test_equality_and_hashes_tell_uneven_layouts_apart():
    default, explicit, uneven = (ShardSpec(Mesh([0, 1]), [Shard(0, s)], meta(5)) for s in (None, (3, 2), (2, 3)))
    assert default == explicit != uneven and hash(default) == hash(explicit)
    assert default.stable_hash() == explicit.stable_hash() != uneven.stable_hash()
    assert pickle.loads(pickle.dumps(uneven)) == uneven
    code = "import torch, poptorch_shard as ps; m = ps.TensorMeta((5,), (1,), torch.float32)\n"
    code += "print(ps.ShardSpec(ps.Mesh([0, 1]), [ps.Shard(0, (2, 3))], m).stable_hash())"
    assert python("-c", code, env={"PYTHONHASHSEED": "5"}).stdout.strip() == uneven.stable_hash()


def test_visualize():
    spec = ShardSpec(Mesh([[[2, 4, 5]], [[0, 1, 3]]]), [Shard(0), Partial(), Shard(2, (1, 0, 3))], meta(2, 3, 4))
    drawing = ps.visualize(spec)
    assert drawing.splitlines() == [
        "Spec(S(0), P, S(2, [1, 0, 3]) on (2, 3, 4)), summed over mesh axes [1]",
        "[0:1] | 0:1 | 1:1 | 1:4",
        "0:3   | 2   | 4   | 5",
        "[1:2] | 0:1 | 1:1 | 1:4",
        "0:3   | 0   | 1   | 3",
    ]
    assert drawing._repr_html_().count("<td") == 6
    assert ps.visualize(ShardSpec(Mesh([1, 0]), [Replicate()], meta())).endswith("| 1, 0")


SQUARE = Mesh.from_shape((2, 2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Mesh([0, 1, 1]), "repeat a rank"),
        (lambda: Mesh((2, 2), ("data", "tensor")), "repeat a rank.*Mesh.from_shape"),
        (lambda: Mesh([[0, 1], [2]]), "nest of ints"),
        (lambda: Mesh([0, -1]), "ints from 0"),
        (lambda: Mesh(2), "from_shape"),
        (lambda: Mesh([0, 1], ("a", "b")), "needs 1 different names"),
        (lambda: Mesh([0], device_type="gpu"), "device_type must be"),
        (lambda: Mesh.from_shape((-1, -1)), "at most one -1"),
        (lambda: Mesh.from_shape((-1, 2)), "do not fill"),
        (lambda: Mesh.from_shape((-1,), device_type="ipu"), "replace the -1"),
        (lambda: Mesh.from_shape((10**6, 10**6)), "at most 65536"),
        (lambda: run(lambda _: Mesh([0, 5]), 2), "rank 5 does not fit the 2 replicas"),
        (lambda: run(lambda _: Mesh.from_shape((2, 2)), 3), r"shape \(2, 2\).*the 3 replicas.*needs 4; start"),
        (lambda: run(lambda _: SQUARE.get_group(0), 3), "mesh or group.*the 3 replicas.*needs 4; start"),
        (lambda: run(lambda group: Mesh([1 + group.rank, 0]), 2), "disagree(?s:.*)rank 2 does not fit"),
        (lambda: Mesh([0, 1]).rank, "no replicas are running.*device_type='ipu'.*ps.training_model"),
        (lambda: SQUARE["z"], "no axis 'z'"),
        (lambda: SQUARE.rank, "needs an axis"),
        (lambda: ShardSpec(SQUARE, [Shard(0)]), "needs 2 placement"),
        (lambda: ShardSpec(SQUARE, [Shard(0), "R"]), "a placement must be"),
        (lambda: ShardSpec(SQUARE, [Shard(0), Shard(2)], meta(4, 4)), "dim 2 is out of range"),
        (lambda: ShardSpec(SQUARE, [Shard(0, (1, 2)), Shard(1)], meta(4, 4)), "add up to 3.*size 4"),
        (lambda: ShardSpec(SQUARE, [Shard(0, (1, 2, 1)), Shard(1)], meta(4, 4)), "axis's 2 replicas"),
        (lambda: ShardSpec(SQUARE, [Shard(0, (1, 2, 1)), Shard(1)]), "axis's 2 replicas"),
        (lambda: ShardSpec(SQUARE, [Shard(0), Shard(0)]).shape, "no tensor_meta"),
        (lambda: ShardSpec(SQUARE, [Shard(0), Shard(0)], meta(4)).dim_map, "all split dim 0"),
        (lambda: ShardSpec(SQUARE, [Shard(0), Shard(0)], meta(5)).local_shape, r"local_slices\(rank\)"),
        (lambda: ShardSpec.from_dim_map(SQUARE, [0, 0], []), "axis 0 cannot be both"),
        (lambda: ShardSpec.from_dim_map(SQUARE, [1], [1]), r"both Shard\(0\) and Partial"),
        (lambda: ShardSpec.from_dim_map(SQUARE, [2], []), "no axis 2"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ps.ShardError, match=words):
        call()

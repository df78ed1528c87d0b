"""Input past a limit is refused before it is read, and input up to it costs no more than its size."""

import itertools

import numpy
import pytest
import torch

import poptorch_shard as ps
from poptorch_shard import Mesh, Replicate, Shard, ShardSpec, ShardTensor, TensorMeta
from poptorch_shard import collectives as C
from poptorch_shard.layout import spec as spec_module

HUGE, ONE, X = range(10**12), Mesh([0]), torch.ones(1)
LOOP = []
LOOP.append(LOOP)


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: Shard(0, HUGE), 65536),
        (lambda: Shard(0, itertools.repeat(1)), 65536),
        (lambda: Mesh(HUGE), 65536),
        (lambda: Mesh(range(10**30)), 65536),
        (lambda: Mesh(range(65537)), 65536),
        (lambda: Mesh([HUGE, HUGE]), 65536),
        (lambda: Mesh([[[0] * 10**4] * 10**4] * 10**4), 65536),
        (lambda: Mesh(torch.zeros(1, dtype=torch.int64).expand(10**6, 10**6)), 65536),
        (lambda: Mesh(numpy.broadcast_to(0, (10**12, 0))), 65536),
        (lambda: Mesh(LOOP), 64),
        (lambda: Mesh([0], names=HUGE), 64),
        (lambda: Mesh.from_shape((1,) * 100000), 64),
        (lambda: Mesh.from_shape(HUGE), 64),
        (lambda: Mesh.from_shape((10**6, 10**6)), 65536),
        (lambda: ShardSpec(ONE, itertools.repeat(Replicate())), 64),
        (lambda: ShardSpec(ONE, [Replicate()], TensorMeta(HUGE, (), torch.float32)), 1024),
        (lambda: ShardSpec.from_dim_map(ONE, HUGE, []), 1024),
        (lambda: ShardSpec.from_dim_map(ONE, [], HUGE), 64),
        (lambda: ps.compute_sharding_shapes_from_chunking_global_shape(ONE, [Shard(0)], HUGE), 1024),
        (lambda: ShardTensor.from_local(X, ONE, [Shard(0)], "chunk", HUGE), 1024),
        (lambda: ShardTensor.from_local(X, ONE, [Shard(0)], {0: itertools.repeat((1,))}), 65536),
        (lambda: ps.shard_tensor(X, ONE, [Shard(0)]).sum(HUGE), 1024),
        (lambda: C.new_group(HUGE), 65536),
        (lambda: C.new_group(*[range(60000)] * 10000), 65536),
        (lambda: C.all_gather_cross_replica(X, 1, dim=0, sizes=HUGE), 65536),
        (lambda: C.slice_cross_replica(X, 1, dim=0, sizes=itertools.count()), 65536),
    ],
)
def test_too_much_is_refused_with_the_limit(call, limit):
    with pytest.raises(ps.ShardError, match=rf"at most.* {limit}\b") as raised:
        call()
    assert len(str(raised.value)) < 2000


def test_meshes_at_the_limits():
    assert Mesh(range(65536)) == Mesh.from_shape((65536,))
    deep = Mesh.from_shape((1,) * 63 + (2,))
    assert deep.ndim == 64 and eval(repr(deep)) == deep


@pytest.mark.parametrize(
    "ranks",
    [
        [range(2), (2, 3)],
        [numpy.arange(2), torch.tensor([2, 3])],
        [[numpy.int8(0), torch.tensor(1)], [numpy.array(2), 3]],
    ],
)
def test_any_nest_of_ints_is_a_mesh(ranks):
    assert Mesh(ranks) == Mesh.from_shape((2, 2))


@pytest.mark.parametrize("ranks", [[[0, 1], 2], [0, [1]], [[0], [1, 2]], [[], []], "01", {0: 1}, {0, 1}, [0.0], [True]])
def test_other_nests_are_refused(ranks):
    with pytest.raises(ps.ShardError, match="rectangular nest of ints"):
        Mesh(ranks)


def test_a_spec_looks_at_each_block_once(monkeypatch):
    spec, seen = ShardSpec(Mesh(range(300)), [Shard(0)], TensorMeta((600,), (1,), torch.float32)), []
    box_at = spec_module.box_at
    monkeypatch.setattr(spec_module, "box_at", lambda spec, at: seen.append(at) or box_at(spec, at))
    assert spec.sharding_shapes(0) == ((2,),) * 300 and len(seen) == 300

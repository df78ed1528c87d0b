"""An argument error that only one member finds never lets the others take its next call for the one they made."""

import pytest
import torch
from harness import CPU_BACKENDS, run, total

import poptorch_shard as ps
from poptorch_shard import collectives as C

X = torch.ones(6, 6)


def dual(group):
    with torch.autograd.forward_ad.dual_level():
        C.all_reduce_cross_replica_sum(torch.autograd.forward_ad.make_dual(X, X), group)


CALLS = {  # each is wrong if `bad`
    "shape": lambda g, bad: C.reduce_scatter_cross_replica_sum(X[: 6 - bad], g, dim=0),
    "no tensor": lambda g, bad: C.all_reduce_cross_replica_sum(None if bad else X, g),
    "sparse": lambda g, bad: C.all_reduce_cross_replica_max(X.to_sparse() if bad else X, g),
    "dim": lambda g, bad: C.all_gather_cross_replica(X, g, dim=0.5 if bad else 0),
    "sizes": lambda g, bad: C.all_gather_cross_replica(X, g, dim=0, sizes=(6, 6, -6 if bad else 6)),
    "split_dim": lambda g, bad: C.all_to_all_single_cross_replica(X, g, split_dim="0" if bad else 0),
    "src": lambda g, bad: C.broadcast_cross_replica(X, g, src=3 * bad),
    "dual": lambda g, bad: dual(g) if bad else C.all_reduce_cross_replica_sum(X, g),
    "operand": lambda g, bad: ps.sharded.colrowrep_sharded_matmul(X, None if bad else X, g),
    "layout": lambda g, bad: ps.sharded.sharded_matmul(X, X, g, "colrow" if bad else "colrowrep"),
    "from_local": lambda g, bad: ps.ShardTensor.from_local(None if bad else X, ps.Mesh([0, 1, 2]), [ps.Shard(0)]),
    "shard_tensor": lambda g, bad: ps.shard_tensor(X, ps.Mesh([0, 1, 2]), [ps.Shard(0)], "float33" if bad else None),
    "new_group": lambda g, bad: C.new_group([1, 1] if bad else [1, 2]),
    "mesh": lambda g, bad: ps.Mesh([1, 1] if bad else [1, 2]),
}


def names_for(backend):
    """Dual levels are shared between threads."""
    return [name for name in CALLS if (name, backend) != ("dual", "simulator")]


def start_afresh(backend):
    """A shared pool may have made the group before, and would not ask about it again."""
    with pytest.raises(ZeroDivisionError):
        run(lambda group: 1 / 0, 3, backend=backend)


@pytest.mark.parametrize(("backend", "name"), [(b, name) for b in CPU_BACKENDS for name in names_for(b)])
def test_all_raise_and_go_on(backend, name):
    def body(group):
        with pytest.raises(ps.ReplicaMismatchError, match="replica 1: "):
            CALLS[name](group, group.rank == 1)
        return total(group)

    if name in ("new_group", "mesh"):
        start_afresh(backend)
    assert run(body, 3, backend=backend) == [3] * 3


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_an_error_that_all_make_leaves_the_group_usable(backend):
    def body(group):
        totals = []
        for call in map(CALLS.get, names_for(backend)):
            for _ in range(2):
                with pytest.raises(ps.ShardError) as raised:
                    call(group, True)
                assert not isinstance(raised.value, (ps.ReplicaMismatchError, ps.ReplicaLostError))
            totals.append(total(group))
        return totals

    assert run(body, 3, backend=backend) == [[3] * len(names_for(backend))] * 3

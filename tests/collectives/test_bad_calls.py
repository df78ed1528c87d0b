"""Calls that are wrong, or that differ between replicas, raise on every replica."""

import pytest
import torch
from harness import CPU_BACKENDS, run

import poptorch_shard as ps
from poptorch_shard import collectives as C

SUM, GATHER, SCATTER = C.all_reduce_cross_replica_sum, C.all_gather_cross_replica, C.reduce_scatter_cross_replica_sum


DISAGREEMENTS = {
    "size": ((SUM, torch.ones(4), "(4,)"), (SUM, torch.ones(5), "(5,)")),
    "shape": ((SUM, torch.ones(2, 3), "(2, 3)"), (SUM, torch.ones(3, 2), "(3, 2)")),
    "dtype": ((SUM, torch.ones(4), "float32"), (SUM, torch.ones(4, dtype=torch.int32), "int32")),
    "operation": ((SUM, torch.ones(4), "all_reduce"), (GATHER, torch.ones(4), "all_gather")),
    "empty": ((GATHER, torch.ones(0), "(0,)"), (GATHER, torch.ones(4), "(4,)")),
    "large": ((SUM, torch.ones(4), "(4,)"), (SUM, torch.ones(1).expand(10**6), "(1000000,)")),
    "huge": ((SUM, torch.ones(4), "(4,)"), (SUM, torch.ones(1).expand(10**7), "(10000000,)")),
    "both huge": ((SUM, torch.ones(1).expand(10**7), "(10000000,)"), (GATHER, torch.ones(1).expand(10**8), "gather")),
    "one side invalid": ((SCATTER, torch.ones(2), "(2,)"), (SCATTER, torch.ones(3), "(3,)")),
}


@pytest.mark.parametrize("kind", DISAGREEMENTS)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_disagreement_raises_on_every_replica_and_leaves_the_group_usable(backend, kind):
    def body(group):
        function, x, _ = DISAGREEMENTS[kind][group.rank]
        with pytest.raises(ps.ReplicaMismatchError) as raised:
            function(x, 2)
        return str(raised.value), SUM(torch.tensor(1), 2).item()

    for message, total in run(body, 2, backend=backend):
        assert all(side in message for _, _, side in DISAGREEMENTS[kind])
        assert total == 2


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("size", [6, 100_000])
def test_calls_that_have_agreed_before_must_come_in_one_order(backend, size):
    def body(group):
        xs = [torch.ones(2, size), torch.ones(size, 2), torch.ones(size + 1)]
        for x in xs * 3:
            SUM(x, group)
        for odd in xs[1:]:
            with pytest.raises(ps.ReplicaMismatchError, match=f"replicas 0, 1: .*\\(2, {size}\\)\n  replica 2: "):
                SUM(odd if group.rank == 2 else xs[0], group)
        return SUM(xs[0], group).unique().tolist()

    assert run(body, 3, backend=backend) == [[3]] * 3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: C.all_gather_cross_replica(x, 2), "replication_factor=2 does not fit the 3 replicas.*pass 3"),
        (lambda x: C.all_gather_cross_replica(x, 1), "replication_factor=1 does not fit"),
        (lambda x: C.all_gather_cross_replica(x, "3"), "must be an int, a Group"),
        (lambda x: C.all_gather_cross_replica(x, ps.Mesh([[0, 1, 2]])), "2 axes; pick one"),
        (lambda x: C.all_gather_cross_replica([1.0], 3), "must be a plain torch.Tensor"),
        (lambda x: C.all_gather_cross_replica(x.to_sparse(), 3), "to_dense"),
        (lambda x: C.all_gather_cross_replica(x, 3, dim=2), r"dim 2 is out of range for shape \(4, 5\)"),
        (lambda x: C.all_gather_cross_replica(x, 3, sizes=(4, 4, 4)), "pass dim="),
        (lambda x: C.all_gather_cross_replica(x, 3, dim=0, sizes=(4, 4)), "each of the 3 replicas"),
        (lambda x: C.all_gather_cross_replica(x, 3, dim=0, sizes=(4, 4, 1)), "position 2 a size of 1"),
        (lambda x: C.reduce_scatter_cross_replica_sum(x, 3), "must start with the number of replicas, 3"),
        (lambda x: C.reduce_scatter_cross_replica_sum(x, 3, dim=1), "equally over 3 replicas; pad it to 6"),
        (lambda x: C.slice_cross_replica(x, 3, dim=0, sizes=(1, 1, 1)), "add up to 3"),
        (lambda x: C.slice_cross_replica(x, 3, dim=0, sizes=(5, -1, 0)), "at least 0, got -1"),
        (lambda x: C.all_to_all_single_cross_replica(x, 3), "cannot split dim 0"),
        (lambda x: C.broadcast_cross_replica(x, 3, src=3), "use 0 to 2"),
        (lambda x: C.all_reduce_cross_replica_max(x.cfloat(), 3), "cannot take the max"),
        (lambda x: C.new_group([0, 3]), "rank 3 does not fit the 3"),
        (lambda x: C.new_group([0, 1], [1, 2]), "repeat a rank"),
        (lambda x: C.new_group([1, 0] if C.world().rank else [0, 1]), r"replica 0: .*\[\[0, 1]].*\n.*\[\[1, 0]]"),
        (lambda x: C.all_gather_cross_replica(x, 3, dim=[0]), "dim must be an int"),
        (lambda x: C.new_group(0, 1), "lists of ranks"),
    ],
)
@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_bad_arguments_raise_on_every_replica(backend, call, words):
    def body(group):
        with pytest.raises(ps.ShardError, match=words):
            call(torch.ones(4, 5))
        return C.all_reduce_cross_replica_sum(torch.tensor(1), 3).item()

    assert run(body, 3, backend=backend) == [3] * 3


def test_forward_mode_is_refused_not_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ps.ShardError, match="forward-mode"):
        C.all_reduce_cross_replica_sum(torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1)), 1)

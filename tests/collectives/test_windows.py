"""What shifts and halos move, and what they refuse. `test_collectives.py` has their values and gradients."""

import pytest
import torch
from harness import CPU_BACKENDS, run

import poptorch_shard as ps
from poptorch_shard.collectives import halo_exchange_cross_replica as halo
from poptorch_shard.collectives import record
from poptorch_shard.collectives import shift_cross_replica as shift


def test_only_the_halo_travels():
    def body(group):
        x = torch.ones(100, 5, requires_grad=True)
        with record() as calls:
            halo(x, group, dim=0, before=1, after=2).sum().backward()
            shift(x, group, wrap=False)
        return [(op, size // 20) for op, size in calls]

    assert run(body, 3) == [
        [("halo", 2), ("halo", 1), ("shift", 0)],
        [("halo", 3), ("halo", 3), ("shift", 100)],
        [("halo", 1), ("halo", 2), ("shift", 100)],
    ]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("dtype", "width"), [(torch.bool, 3), (torch.bfloat16, 3), (torch.float64, 200_000)])
def test_dtypes_large_parts_and_out(backend, dtype, width):
    def body(group):
        whole = torch.rand(width, 6, generator=torch.Generator().manual_seed(0)).round().to(dtype)
        x, out = whole[:, 2 * group.rank :][:, :2], torch.empty(width, 8, dtype=dtype)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            assert halo(x, group, dim=1, before=3, after=3, wrap=True, out=out) is out
        assert torch.equal(out, whole.roll(3 - 2 * group.rank, 1).repeat(1, 2)[:, :8])
        x = x.contiguous()
        assert torch.equal(shift(x, group, out=x), whole.roll(2 - 2 * group.rank, 1)[:, :2])

    run(body, 3, backend=backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, g: halo(x, g, dim=0, before=-1, after=0), "before must be at least 0"),
        (lambda x, g: halo(x, g, dim=2, before=1, after=0), "out of range"),
        (lambda x, g: halo(x, g, dim=0, before=1, after=0, sizes=(2, 2)), "each of the 3 replicas"),
        (lambda x, g: halo(x, g, dim=0, before=1, after=0, sizes=(2, 3, 2)), "true size"),
        (lambda x, g: halo(x[:0], g, dim=0, before=1, after=0, wrap=True), "nothing to wrap"),
        (lambda x, g: halo(x[: g.rank], g, dim=0, before=1, after=0), "disagree"),
        (lambda x, g: halo(x, g, dim=0, before=g.rank, after=0), "disagree"),
        (lambda x, g: shift(x, g, offset=g.rank), "disagree"),
        (lambda x, g: shift(x, g, offset=0.5), "offset must be an int"),
    ],
)
def test_bad_calls_raise_on_every_replica(backend, call, words):
    def body(group):
        with pytest.raises(ps.ShardError, match=words):
            call(torch.ones(2, 3), group)

    run(body, 3, backend=backend)

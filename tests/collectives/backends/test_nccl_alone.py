"""A process group that has only NCCL: CPU tensors go by a gloo of our own, and never by the GPU."""

import contextlib
import warnings
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import run, take_meta_for_a_gpu, total
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import collectives as C
from poptorch_shard.collectives import runtime
from poptorch_shard.collectives.backends import companion, connect, distributed
from poptorch_shard.collectives.backends.nccl import NcclChannel
from poptorch_shard.collectives.compat_distributed import timeout_of

LARGE = (1100, 513)  # above the size from which gloo's own collectives are used


@contextlib.contextmanager
def nccl_alone(shm=False):
    """In a pool's replica: a new runtime, to which all process groups claim to be NCCL's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend", lambda _: "nccl")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        own = runtime.Runtime(dist.get_rank(), dist.get_world_size(), connect.Connector(shm, 20))
        patch.setattr(runtime.thread, "runtime", own)
        yield patch


def check_values(group):
    for shape in [(2, 3), LARGE]:
        inputs = [torch.randn(shape, generator=torch.Generator().manual_seed(r)).round() for r in range(group.size)]
        x, out = inputs[group.rank], torch.empty(shape)
        assert_close(C.all_reduce_cross_replica_sum(x, group), sum(inputs), rtol=0, atol=0)
        assert_close(C.all_gather_cross_replica(x, group), torch.stack(inputs), rtol=0, atol=0)
        assert_close(C.broadcast_cross_replica(x.T.bfloat16(), group, src=1), inputs[1].T.bfloat16(), rtol=0, atol=0)
        with torch.inference_mode():
            assert C.broadcast_cross_replica(x, group, out=out) is out and torch.equal(out, inputs[0])


def test_host_traffic_never_reaches_the_gpu(tmp_path):
    def body(_):
        with nccl_alone():
            group, model, x = C.new_group([2, 0, 1]), nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 5)), torch.ones(4)
            check_values(group)
            expected = model(x)
            ps.parallelize(model, ps.Mesh([0, 1, 2]), {"0": ps.nn.Column(), "1": ps.nn.Row()})
            assert_close(model(x), expected)
            ps.save(model, tmp_path / "model")  # NCCL's watchdog would time the wait for a slow disk
            pair = dist.new_group([0, 2])
            assert dist.get_rank() == 1 or total(pair) == 2  # only its members connect
            return group.backend, [c.calls for c in runtime.current().channels if isinstance(c, NcclChannel)]

    assert run(body, 3, backend="gloo") == [("nccl", [0, 0, 0]), ("nccl", [0, 0]), ("nccl", [0, 0, 0])]


@pytest.mark.skipif(torch.__version__ < "2.1", reason="it has no process group without a part for the CPU")
def test_a_real_process_group_without_a_cpu_part():
    def body(_):
        theirs = dist.new_group(backend="cuda:gloo", timeout=timedelta(hours=2))
        try:
            return total(theirs), timeout_of(theirs)
        finally:
            dist.destroy_process_group(theirs)

    assert run(body, 3, backend="gloo") == [(3, 7200)] * 3


def test_the_timeout_is_read_from_nccl():
    def backend(device):
        if device.type == "cpu":
            raise RuntimeError("No backend type associated with device type cpu")
        return SimpleNamespace(options=SimpleNamespace(_timeout=timedelta(hours=2)))

    assert timeout_of(SimpleNamespace(_get_backend=backend)) == 7200


@pytest.mark.parametrize("shm", [False, True])
def test_calls_are_compared_on_the_host_which_tells_the_devices_apart(shm):
    def body(_):
        with nccl_alone(shm) as patch:
            take_meta_for_a_gpu(patch)
            group = C.world()
            for x in (torch.ones(2 + group.rank, device="meta"), torch.ones(2, device="meta" if group.rank else "cpu")):
                with pytest.raises(ps.ReplicaMismatchError, match=r"replicas? 1.*: all_reduce of float32 .*on the GPU"):
                    C.all_reduce_cross_replica_sum(x, group)
            return total(group)

    assert run(body, 3, backend="gloo") == [3] * 3


def test_a_large_broadcast_makes_no_copy_for_each_peer():
    def body(group):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sending:
            values = C.broadcast_cross_replica(torch.full(LARGE, group.rank), group, src=2).unique().tolist()
        assert [call.args[1].numel() for call in sending.call_args_list] == [2 * distributed.HEADER_BYTES]
        return values

    assert run(body, 3, backend="gloo") == [[2]] * 3


def test_gloo_compares_a_call_without_another_round_trip():
    def body(group):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sending:
            return total(group, 4 * 128 * 768), sending.call_count

    assert run(body, 2, backend="gloo") == [(2, 1)] * 2


@pytest.mark.parametrize("failure", ["no interface", "no route"])
def test_nccl_carries_everything_where_gloo_cannot_connect(failure):
    def body(_):
        connected = companion._connect

        def refused(store, rank, size, timeout):
            gloo = connected(store, rank, size, timeout)
            if size > 1:
                gloo.barrier().wait()
                raise RuntimeError("connection refused")
            return gloo

        with nccl_alone() as patch:
            if dist.get_rank() == 1 and failure == "no interface":
                patch.setenv("GLOO_SOCKET_IFNAME", "absent0")
            elif dist.get_rank() == 1:
                patch.setattr(companion, "_connect", refused)
            patch.setattr(NcclChannel, "_device", lambda *_: torch.device("cpu"))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                groups = [C.world(), runtime.current().connect.over(dist.group.WORLD, (2, 1, 0))[0]]
            assert isinstance(groups[1], NcclChannel) and groups[0]._host is groups[0]._device
            return total(groups[0]), ["GLOO_SOCKET_IFNAME" in str(warning.message) for warning in caught]

    assert run(body, 3, backend="gloo") == [(3, [True]), (3, []), (3, [])]


def test_asking_for_nccl_in_a_group_without_it_is_an_error():
    def body(_):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ps.ShardError, match="started with 'gloo'"):
            patch.setenv("POPTORCH_SHARD_BACKEND", "nccl")
            connect.Connector()((0, 1, 2))

    run(body, 3, backend="gloo")

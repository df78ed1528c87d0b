"""What is particular to the shared-memory back end. The common suites cover its values and gradients."""

import os
import socket
import warnings

import pytest
import torch
from harness import run, total

import poptorch_shard as ps
from poptorch_shard import collectives as C


def test_a_tensor_larger_than_the_arena():
    def body(group):
        arenas = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        size = max(os.stat(fd).st_size for fd in arenas if "memfd:poptorch_shard" in os.path.realpath(fd))
        return C.all_reduce_cross_replica_sum(torch.ones(2 << 20), 2).unique().tolist(), size < 8 << 20

    assert run(body, 2, backend="shm") == [([2], True)] * 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("n", [3, 50_001])
def test_a_repeated_call_is_not_mistaken_for_one_that_resembles_it(mode, n):
    def inputs(rank):
        x = torch.arange(3.0 * n).view(3, n) + 10 * rank
        others = [x.view(n, 3).T, x._neg_view(), x.int(), x.view(3, 1, n), x[0].expand(3, n), x[:, :2]]
        others.append(torch.nn.Parameter(x))
        return [each for other in others for each in (x, x, x, other)]

    def body(group):
        with mode():
            calls = C.all_gather_cross_replica, C.reduce_scatter_cross_replica_sum
            results = [[call(x, group) for x in inputs(group.rank)] for call in calls]
        assert results[0][-1].requires_grad == (mode is torch.enable_grad)
        wholes = [torch.stack(xs) for xs in zip(*map(inputs, range(3)))]
        torch.testing.assert_close(results, [wholes, [x.sum(0, dtype=x.dtype)[group.rank] for x in wholes]])

    run(body, 3, backend="shm")


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 2])
def test_all_fall_back_to_gloo_with_one_warning_if_one_cannot_attach(failing):
    def body(group):
        def full(*_):
            raise OSError(28, "No space left on device")

        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if group.rank == failing:
                patch.setattr(os, "posix_fallocate", full)
            fresh = C.new_group([0, 2, 1])
        return fresh.backend, total(fresh), [str(warning.message) for warning in caught]

    with ps.ReplicaPool(3, "shm", timeout=60) as pool:
        results = pool.run(body)
    assert [result[:2] for result in results] == [("gloo", 3)] * 3
    (warning,) = (warning for result in results for warning in result[2])
    assert f"replica {failing} cannot use shared memory" in warning and "No space" in warning


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as a second user")
def test_another_user_is_not_given_the_arena():
    from poptorch_shard.collectives.backends.shm.arena import _Handshake

    first, second = _Handshake(2, 0), _Handshake(2, 1)
    offer, (connected, tell) = first.offer(None), os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setuid(65534)
            with socket.socket(socket.AF_UNIX) as link:
                link.settimeout(30)
                link.connect(offer[0])
                os.write(tell, b"c")
                given = link.recvmsg(1, socket.CMSG_LEN(4))[1]
            os._exit(int(bool(given) or os.access(f"/proc/{os.getppid()}/fd/{first.arena.fd}", os.R_OK)))
        finally:
            os._exit(2)
    os.close(tell)
    assert os.read(connected, 1) == b"c"
    os.close(connected)
    second.offer(None)
    token = second.connect(offer)
    first.hand_over(token), second.hand_over(token)
    first.close(), second.close()
    assert os.waitpid(pid, 0)[1] == 0
    assert second.arena.memory[:16].hex() == token

"""torch.distributed's own calls on the back end "shm"."""

import functools
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import run, torchrun
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.backends.shm import arena, mailboxes

gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
SIZES = [0, 5, 150_000]  # the last takes several rounds


def on_shm(body, *args, ranks=None, timeout=60):
    """`body(process_group, rank, *args)` on those of three replicas that are in a new process group."""

    def replica(world):
        group = dist.new_group(ranks, timedelta(seconds=timeout), "shm")
        if ranks is None or world.rank in ranks:
            try:
                return body(group, dist.get_rank(group), *args)
            finally:
                dist.destroy_process_group(group)

    return run(replica, 3, backend="shm")


def drawn(*shape, dtype=torch.float64):
    """Equal on all replicas, and small whole numbers, which no order of adding rounds."""
    return torch.randint(-5, 6, shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def strided(x):
    return torch.empty(*x.shape, 2, dtype=x.dtype)[..., 0].copy_(x)


REDUCTIONS = {
    "SUM": lambda xs: xs.sum(0),
    "AVG": lambda xs: xs.sum(0) / 3,
    "PRODUCT": lambda xs: xs.prod(0),
    "MIN": lambda xs: xs.amin(0),
    "MAX": lambda xs: xs.amax(0),
    "BAND": lambda xs: xs[0] & xs[1] & xs[2],
    "BOR": lambda xs: xs[0] | xs[1] | xs[2],
    "BXOR": lambda xs: xs[0] ^ xs[1] ^ xs[2],
    "PREMUL_SUM": lambda xs: xs.sum(0) / 4,
}


def test_reductions():
    def body(group, rank):
        for name, dense in REDUCTIONS.items():
            op = dist._make_nccl_premul_sum(0.25) if name == "PREMUL_SUM" else getattr(dist.ReduceOp, name)
            for size, lay in zip([*SIZES, 5], [torch.clone] * 3 + [strided]):
                xs = drawn(3, 3, size, dtype=torch.int32 if name[0] == "B" else torch.float32)
                expected = dense(xs).to(xs.dtype)
                dist.all_reduce(x := lay(xs[rank]), op, group)
                assert_close(x, expected)
                dist.reduce(x := lay(xs[rank]), 2, op, group)
                assert_close(x, expected if rank == 2 else xs[rank])
                scatter_single(out := lay(xs[0, 0]), x := lay(xs[rank]), op, group)
                assert_close((out, x), (expected[rank], xs[rank]))
                scatter_single(x[rank], x, op, group)
                assert_close(x[rank], expected[rank])
                dist.reduce_scatter(out := lay(xs[0, 0, rank:]), [xs[rank, i, i:] for i in range(3)], op, group)
                assert_close(out, expected[rank, rank:])

    on_shm(body)


@pytest.mark.parametrize("ranks", [None, [0, 2], [1]])
def test_collectives_that_move_data(ranks):
    def body(group, rank):
        count, root = group.size(), (ranks or [1])[-1]
        at = dist.get_group_rank(group, root)
        cases = [(size, torch.float32, torch.clone) for size in SIZES]
        for size, dtype, lay in [*cases, (7, torch.bfloat16, strided), (7, torch.bool, torch.clone)]:
            xs = drawn(count, count, size, dtype=dtype)

            def blank(like, lay=lay):
                return lay(torch.zeros_like(like))

            dist.broadcast(x := lay(xs[rank]), root, group)
            assert_close(x, xs[at])
            gather_single(out := blank(xs[0]), lay(xs[0, rank]), group)
            assert_close(out, xs[0])
            (out := blank(xs[0]))[rank] = xs[0, rank]
            gather_single(out, out[rank], group)  # in place, as FSDP2 calls it
            assert_close(out, xs[0])
            uneven = [xs[i, 0, i:] for i in range(count)]
            dist.all_gather(outs := list(map(blank, uneven)), uneven[rank], group)
            assert_close(outs, uneven)
            dist.gather(xs[rank], outs := list(map(blank, xs)) if rank == at else None, root, group)
            assert_close(outs, list(xs) if rank == at else None)
            dist.scatter(out := blank(xs[0]), list(xs) if rank == at else None, root, group)
            assert_close(out, xs[rank])
            dist.all_to_all_single(out := blank(xs[0]), lay(xs[rank]), group=group)
            assert_close(out, xs[:, rank])
            sent, wanted = ([xs[i, j, i * j * 3 :] for i, j in pairs] for pairs in pairs_of(rank, count))
            dist.all_to_all(outs := list(map(blank, wanted)), sent, group)
            assert_close(outs, wanted)
            out = blank(torch.cat(wanted))
            dist.all_to_all_single(out, torch.cat(sent), list(map(len, wanted)), list(map(len, sent)), group)
            assert_close(out, torch.cat(wanted))
        dist.all_gather_object(objects := [None] * count, {"rank": "r" * rank}, group)
        assert objects == [{"rank": "r" * i} for i in range(count)]
        dist.barrier(group)

    def pairs_of(rank, count):
        return [(rank, j) for j in range(count)], [(i, rank) for i in range(count)]

    on_shm(body, ranks=ranks)


def test_calls_leave_autograd_and_storages_as_gloo_does():
    def body(group, rank):
        weight = torch.nn.Parameter(torch.full((2,), 1.0 + rank))
        loss = (weight * weight).sum()
        work = dist.all_reduce(weight, group=group, async_op=True)
        assert work.wait() and work.is_completed() and work.get_future().wait()[0].tolist() == [6, 6]
        loss.backward()  # which would refuse a changed version
        weight.untyped_storage().resize_(0)
        with torch.inference_mode():
            dist.all_reduce(x := torch.ones(2), group=group)
        dist.all_reduce(x, group=group)
        dist.all_reduce(z := torch.tensor([1j]), group=group)
        return x.tolist(), z.item(), dist.get_backend(group).lower()

    assert on_shm(body) == [([9, 9], 3j, "shm")] * 3


def test_sends_and_receives():
    def body(group, rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        for size, lay in zip([*SIZES, 5], [torch.clone] * 3 + [strided]):
            xs = drawn(3, 3, size)
            sends = [dist.isend(lay(xs[rank, tag]), after, group, tag) for tag in range(3)]
            for tag in (2, 0, 1):
                out = lay(torch.zeros(size).double())
                assert dist.recv(out, before, group, tag) == before
                assert_close(out, xs[before, tag])
            assert all(work.wait() for work in sends)
        ops = [dist.P2POp(dist.irecv, out, after, group), dist.P2POp(dist.isend, xs[rank, 0], before, group)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        assert_close(out, xs[after, 0])
        if rank:
            return dist.send(torch.tensor(10 * rank), 0, group, tag=7)
        return sorted((dist.recv(x := torch.tensor(0), None, group, tag=7), x.item()) for _ in range(2))

    assert on_shm(body)[0] == [(1, 10), (2, 20)]


def test_messages_of_any_size_overwrite_none_that_is_unread_and_give_their_memory_back():
    def body(group, rank):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"_ENVELOPES": 4, "_AHEAD_BYTES": 1 << 20, "_KEPT_BYTES": 1 << 20}.items():
                patch.setattr(mailboxes, name, value)
            for index in range(60):
                x = torch.arange(index * 7919 % 50_000 + 10**6 * (index % 20 == 9)) + index
                if rank:
                    time.sleep(0.01 * (index % 7 == 0))
                    dist.recv(out := torch.zeros_like(x), 0, group)
                    assert torch.equal(out, x)
                else:
                    dist.send(x, 1, group)
            dist.barrier(group)
        return os.fstat(group._mailboxes._arena.fd).st_blocks * 512

    assert on_shm(body, ranks=[0, 1])[0] < 4 << 20  # of which the arena has half


def test_a_large_send_is_complete_once_its_receive_is_posted():
    def body(group, rank):
        x = torch.full((5 << 20,), 1.0 + rank)
        work = dist.isend(x, 1, group) if rank == 0 else None
        assert rank or not work.is_completed()
        dist.barrier(group)
        work = work or dist.irecv(x, 0, group)
        assert rank or work.wait()
        dist.barrier(group)  # at which the receiver arrives without having waited
        assert work.wait() and x.sum() == len(x)

    on_shm(body, ranks=[0, 1])


DISAGREEMENTS = {
    r"all_reduce \(SUM\) of float32 \(2,\).*\n.*\(3,\)": lambda g, odd: dist.all_reduce(torch.ones(2 + odd), group=g),
    r"\(SUM\).*\n.*\(AVG\)": lambda g, odd: dist.all_reduce(
        torch.ones(2), dist.ReduceOp.AVG if odd else dist.ReduceOp.SUM, g
    ),
    "broadcast.*\n.*barrier": lambda g, odd: dist.barrier(g) if odd else dist.broadcast(torch.ones(1), 0, g),
    "gather.*\n.*the output is": lambda g, odd: gather_single(torch.ones(3 + odd), torch.ones(1), g),
    r"\(2,\)\n.*no sparse": lambda g, odd: dist.all_reduce(
        torch.ones(2).to_sparse() if odd else torch.ones(2), group=g
    ),
    r"sending \[1, 1, 1\].*\n.*sending \[2, 0, 1\]": lambda g, odd: dist.all_to_all_single(
        torch.ones(3), torch.ones(3), None, [2, 0, 1] if odd else None, g
    ),
}


def test_calls_that_disagree_raise_on_all_and_leave_the_group_usable():
    def body(group, rank):
        for words, call in DISAGREEMENTS.items():
            with pytest.raises(ps.ReplicaMismatchError, match=words):
                call(group, rank == 1)
        with pytest.raises(ps.ShardError, match="cannot take the xor of torch.float32"):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.BXOR, group)
        if rank == 0:
            dist.send(torch.ones(3), 1, group), dist.send(torch.ones(2), 1, group)
        if rank == 1:
            with pytest.raises(
                ps.ReplicaMismatchError, match=r"0: send of float32 \(3,\)\n.*1: recv of float32 \(2,\)"
            ):
                dist.recv(torch.ones(2), 0, group)
            dist.recv(torch.ones(2), 0, group)
        dist.all_reduce(x := torch.ones(1), group=group)
        return x.item()

    assert on_shm(body) == [3] * 3


def test_a_root_that_is_no_member_is_refused():
    def body(group, rank):
        x = torch.ones(2)
        calls = [
            (group.broadcast, dist.BroadcastOptions(), [[x]]),
            (group.reduce, dist.ReduceOptions(), [[x]]),
            (group.gather, dist.GatherOptions(), [[], [x]]),
            (group.scatter, dist.ScatterOptions(), [[x], []]),
        ]
        for call, options, args in calls:
            for root in (-1, 3):
                options.rootRank = root
                with pytest.raises(ps.ShardError, match=f"no member at position {root}; name one from 0 to 2"):
                    call(*args, options)
        with pytest.raises(ps.ReplicaMismatchError, match="no member at position 3"):
            calls[0][1].rootRank = 3 * (rank == 1)
            group.broadcast([x], calls[0][1])
        dist.all_reduce(x, group=group)
        return x.tolist()

    assert on_shm(body) == [[3, 3]] * 3


def test_members_that_cannot_share_memory_all_raise():
    def elsewhere(*_):
        raise ConnectionRefusedError("on another host")

    def body(world):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(
            ps.ShardError, match='replica 2 .*another host.*"gloo"'
        ):
            if world.rank == 2:
                patch.setattr(arena._Handshake, "connect", elsewhere)
            dist.new_group(backend="shm")

    run(body, 3, backend="shm")


@pytest.mark.gpu
def test_cuda_tensors_go_through_the_host():
    def body(group, rank):
        with pytest.warns(UserWarning, match="through the host"):
            dist.all_reduce(x := torch.ones(2, device="cuda"), group=group)
            dist.isend(x * rank, (rank + 1) % 3, group)
        dist.recv(x, (rank - 1) % 3, group)
        return x.is_cuda and x.tolist()

    assert on_shm(body) == [[6, 6], [0, 0], [3, 3]]


def poll(work):
    deadline = time.monotonic() + 30
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_polling_gets_a_peers_last_message_and_then_names_the_peer():
    def body(world):
        group, x = dist.new_group(backend="shm"), torch.tensor(5 * world.rank)
        if world.rank == 1:
            return dist.send(x, 0, group)
        poll(dist.irecv(x, 1, group))
        with pytest.raises(ps.ReplicaLostError, match="replica 1 .* in recv"):
            poll(dist.irecv(x, 1, group))
        return x.item()

    assert run(body, 2, backend="shm")[0] == 5


WAITS = {
    "all_reduce": lambda group: dist.all_reduce(torch.ones(1), group=group),
    "recv": lambda group: dist.recv(torch.ones(1), 1, group),
    "send": lambda group: dist.send(torch.ones(5 << 20), 1, group),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", WAITS)
@pytest.mark.parametrize("how", ["returned", "killed", "timed out"])
def test_a_peer_that_never_comes_is_named(how, call):
    def body(world):
        group = world.kept = dist.new_group([0, 1, 2], timedelta(seconds=3 if how == "timed out" else 60), "shm")
        if world.rank == 1:
            {"killed": functools.partial(os.kill, os.getpid(), signal.SIGKILL), "returned": int}.get(
                how, functools.partial(time.sleep, 4)
            )()
            return
        with pytest.raises(ps.ReplicaLostError, match=f"(?=.*replica 1)(?=.*{how}).* in {call}"):
            WAITS[call](group)
        with pytest.raises(ps.ReplicaLostError, match="unusable"):
            WAITS[call](group)

    if how == "killed":
        with pytest.raises(ps.ReplicaLostError, match="replica 1 was killed"):
            run(body, 3, backend="shm")
    else:
        run(body, 3, backend="shm")


@pytest.mark.slow
def test_a_message_that_is_never_received_does_not_reach_the_next_job():
    def body(world):
        world.kept = dist.new_group(backend="shm")
        if world.rank == 0:
            dist.send(torch.ones(1), 1, world.kept)

    with pytest.raises(ps.ReplicaMismatchError, match="messages from replica 0 to 1"):
        run(body, 2, backend="shm")


@pytest.mark.slow
def test_as_the_default_group_under_torchrun(tmp_path):
    (tmp_path / "job.py").write_text("""
import torch, torch.distributed as dist, poptorch_shard as ps
dist.init_process_group("shm")
dist.all_reduce(x := torch.tensor(dist.get_rank()))
pair = dist.new_group([0, 2])
if dist.get_rank() != 1:
    dist.all_reduce(x, group=pair)
ours = ps.collectives.new_group([2, 1, 0])
ys = ps.collectives.all_gather_cross_replica(x, ours).tolist()
print(f"{dist.get_backend().lower()} {ours.backend} {ys}\\n", end="")
dist.destroy_process_group()
""")
    result = torchrun(3, tmp_path / "job.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stdout) == (0, "shm shm [6, 3, 6]\n" * 3), result.stderr

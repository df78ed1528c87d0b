"""What a training step asks of NCCL, at replica counts that no test machine has.

One replica runs on meta tensors over torch's fake process group. Those have no values, so any other way of reading
one than `Traffic` answers, such as a copy to the host or a mask as an index, raises.
"""

import contextlib
import os
import traceback
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from harness import take_meta_for_a_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import poptorch_shard as ps
from poptorch_shard.collectives import runtime
from poptorch_shard.collectives.backends.channel import Channel
from poptorch_shard.collectives.backends.nccl import NcclChannel
from poptorch_shard.parameters import agreement

fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
transformers = pytest.importorskip("transformers")

LAYERS, WIDTH, INNER, VOCAB, ROWS, LENGTH = 2, 256, 704, 1088, 24, 5


class Echo(Channel):
    """The host's channel, on which all peers say what this replica says."""

    def _run(self, transfer, x, out):
        parts = [transfer.outgoing(x, self.rank)[self.rank]] * len(transfer.senders)
        return transfer.combine(parts, x.new_empty(transfer.shape) if out is None else out)


@contextlib.contextmanager
def replica(rank, size):
    def connect(ranks):
        if rank in ranks:
            device = NcclChannel(dist.new_group(sorted(ranks)), ranks, 60, None)
            device.host = Echo(ranks, ranks.index(rank))
            return device.host, device

    dist.init_process_group("cpu:fake,meta:fake", store=dist.HashStore(), rank=rank, world_size=size)
    try:
        with pytest.MonkeyPatch.context() as patch, torch.autograd.set_multithreading_enabled(True):
            patch.setattr(runtime.thread, "runtime", runtime.Runtime(rank, size, connect))
            patch.setattr(agreement, "FIRST_CALLS", 0)  # it reads checksums in the first steps, and every hundredth
            yield patch
    finally:
        dist.destroy_process_group()


class Traffic(TorchDispatchMode):
    """Counts NCCL's calls by operation, members and bytes. Answers reads of the device with 1, and notes who asked."""

    def __init__(self):
        super().__init__()
        self.calls, self.readers = Counter(), []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        tensors = [x for x in tree_flatten(args)[0] if isinstance(x, torch.Tensor)]
        name = op.overloadpacket.__name__
        is_to_host = name == "_to_copy" and (kwargs or {}).get("device") == torch.device("cpu")
        if op.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
            assert all(x.device.type == "meta" and x.is_contiguous() for x in tensors)
            self.calls[name.strip("_"), group.size(), max(x.nbytes for x in tensors)] += 1
        elif (name == "_local_scalar_dense" or is_to_host) and not tensors[0].is_cpu:
            frames = [frame for frame in traceback.extract_stack()[:-1] if "/torch/" not in frame.filename]
            self.readers.append(os.path.basename(frames[-1].filename))
            return torch.ones_like(tensors[0], device="cpu") if is_to_host else 1
        return op(*args, **kwargs or {})


def second_step(data, tensor, **options):
    """The traffic of one step of a Llama, once the optimizer has its state."""
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=64)
    with replica(3, data * tensor) as patch:
        mesh = ps.Mesh.from_shape((data, tensor), ("data", "tensor"))
        with torch.device("meta"):
            model = ps.parallelize(transformers.LlamaForCausalLM(config), mesh)
        take_meta_for_a_gpu(patch)
        step = ps.training_model(model, torch.optim.AdamW(model.parameters()), mesh, max_grad_norm=1.0, **options)
        ids = torch.randint(VOCAB, (ROWS, LENGTH))
        for _ in range(2):
            with Traffic() as traffic:
                step(ids, labels=ids)
    return traffic


def tensor_axis_calls(members, tokens):
    """In float32."""
    norms = 2 * LAYERS + 1
    return Counter(
        [
            *[("allreduce", members, 4 * tokens * WIDTH)] * (1 + 2 * LAYERS),  # the embedding, and the row layers
            ("allreduce", members, 4 * 2 * tokens),  # the loss: each token's largest logit, and whether it is NaN
            ("allreduce", members, 4 * 2 * tokens),  # its sum of exponentials, and the target's logit
            *[("allreduce", members, 4 * tokens * WIDTH)] * (1 + 2 * LAYERS),  # backward: the head, qkv, gate and up
            ("broadcast", members, 4 * norms * WIDTH),  # the first member's replicated gradients
            ("allreduce", members, 4 * 2 * norms),  # whether each differed by more than rounding
            ("allreduce", members, 4),  # the norm for clipping
            ("allreduce", members, 4 * 2),  # the largest of the members' roundings of it, and whether it is NaN
        ]
    )


@pytest.mark.parametrize("replicas", [8, 64])
def test_a_step_over_a_tensor_axis(replicas):
    traffic = second_step(1, replicas)
    assert traffic.calls == tensor_axis_calls(replicas, ROWS * LENGTH)
    assert traffic.readers == ["agreement.py"]  # whether the replicas agree, before the update


@pytest.mark.parametrize(("data", "tensor"), [(2, 4), (4, 16)])
@pytest.mark.parametrize("is_told", [True, False], ids=["loss_weight", "counted labels"])
def test_a_step_with_a_data_axis(data, tensor, is_told):
    traffic = second_step(data, tensor, loss_weight=(lambda ids, labels: labels[:, 1:].numel()) if is_told else None)
    own = (2 * VOCAB + LAYERS * (4 * WIDTH + 3 * INNER)) * WIDTH // tensor + (2 * LAYERS + 1) * WIDTH
    layers = tensor_axis_calls(tensor, ROWS // data * LENGTH)
    buckets_and_loss = list((traffic.calls - layers).elements())
    assert not layers - traffic.calls
    assert {call[:2] for call in buckets_and_loss} == {("allreduce", data)}
    assert sum(size for *_, size in buckets_and_loss) == 4 * own + 4 * is_told
    # Unless it is told, the step must learn how many labels the loss has counted, to weigh the data replicas.
    assert traffic.readers == ["formula.py"] * (not is_told) + ["agreement.py"]


@pytest.mark.parametrize("replicas", [8, 64])
def test_sequence_parallel_layers_gather_and_scatter_once(replicas):
    with replica(3, replicas) as patch, Traffic() as traffic:
        options = {"replication_factor": replicas, "sequence_dim": 1, "device": "meta", "bias": False}
        up, down = ps.nn.ColumnParallelLinear(6, INNER, **options), ps.nn.RowParallelLinear(INNER, 6, **options)
        take_meta_for_a_gpu(patch)
        down(up(torch.empty(2, LENGTH, 6, device="meta", requires_grad=True))).sum().backward()
    whole = 4 * 2 * LENGTH * replicas * 6
    # Backward gathers the output's gradient, and the input again, of which only a shard was saved.
    assert traffic.calls == {("allgather_base", replicas, whole): 3, ("reduce_scatter_base", replicas, whole): 2}
    assert traffic.readers == []


def test_a_collective_on_a_device_keeps_backward_on_its_thread():
    with replica(0, 8) as patch:
        take_meta_for_a_gpu(patch)
        for device, is_handed_over in [("cpu", True), ("meta", False)]:
            ps.collectives.all_reduce_cross_replica_sum(torch.ones(2, device=device, requires_grad=True), 8)
            assert torch.autograd.is_multithreading_enabled() == is_handed_over

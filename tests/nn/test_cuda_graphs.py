"""Capturing a sharded model in a CUDA graph: on a GPU, and against a generator that refuses what a GPU's would."""

import contextlib
import struct
import threading

import pytest
import torch
from harness import needs_cuda_build, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.nn.streams import private_random

GPU = torch.device("cuda", 0)


class Generator(threading.local):
    """A seed and an offset for each simulated replica. Like torch 2.0's, it is out of reach during a capture."""

    seed, offset, is_capturing = 5, 0, False

    def __reduce__(self):
        """A replica's copy of its job gets the one that is installed."""
        return lambda: torch.cuda.default_generators[0], ()

    def get_state(self, _):
        assert not self.is_capturing
        return torch.tensor(list(struct.pack("QQ", self.seed, self.offset)), dtype=torch.uint8)

    def set_state(self, state, _):
        assert not self.is_capturing
        self.seed, self.offset = struct.unpack("QQ", bytes(state.tolist()))

    def manual_seed(self, seed):
        assert not self.is_capturing
        self.seed, self.offset = seed, 0

    @contextlib.contextmanager
    def capturing(self):
        self.is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the simulator would save and restore the real generators through the mock")
    generator = Generator()
    monkeypatch.setattr(torch.cuda, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", generator.set_state)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: generator.is_capturing)
    return generator


class OnGpu(nn.Parameter):
    device = GPU


class Draw(nn.Module):
    """Advances the generator as dropout would, and notes its seed."""

    def __init__(self, generator, is_on):
        super().__init__()
        self.generator, self.is_on = generator, is_on

    def forward(self, x):
        self.seed = self.generator.seed
        self.generator.offset += 4 * (self.is_on and self.training)
        return x.tanh()


class Block(nn.Sequential):
    recomputes = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False) if self.recomputes else super().forward(x)


def block(generator, draws_in_split_work):
    model = Block(nn.Linear(4, 7), Draw(generator, draws_in_split_work), nn.Linear(7, 5), Draw(generator, True))
    expected = model(torch.ones(2, 4)).detach()
    ps.parallelize(model, ps.Mesh([0, 1, 2]), {"0": ps.nn.Column(), "2": ps.nn.Row()})
    model[0]._parameters["weight"] = OnGpu(ps.to_local(model[0].weight).detach())
    return model, expected


def test_a_capture_in_training_mode_leaves_the_gpus_generator_alone(gpu):
    def body(_):
        model, expected = block(gpu, False)
        model(torch.ones(2, 4, requires_grad=True))
        private, offset = model[1].seed, gpu.offset
        with gpu.capturing():
            y = model(torch.ones(2, 4, requires_grad=True))
            y.sum().backward()
        assert_close(y, expected)
        return private, (model[3].seed, gpu.offset - offset)

    private, shared = zip(*run(body, 3))
    assert len(set(private)) == 3 and set(shared) == {(5, 4)}


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_capture_refuses_dropout_in_split_work(gpu, recomputes):
    def body(_):
        (model, expected), x = block(gpu, True), torch.ones(2, 4)
        model.recomputes = recomputes
        loss = model(x).sum()
        block(gpu, False)[0](x)  # another model runs before the recomputation
        loss.backward()
        with gpu.capturing(), pytest.raises(ps.ShardError, match="split work draws random numbers"):
            model(x)
        model[1].is_on = False
        model(x)
        with gpu.capturing():
            assert_close(model(x), expected)

    run(body, 3)


def test_a_capture_needs_a_warm_up_in_its_own_mode(gpu):
    def body(group):
        model, _ = block(gpu, True)
        for warm_up in (lambda _: None, model):
            model.eval()
            warm_up(torch.ones(2, 4))
            with gpu.capturing(), pytest.raises(ps.ShardError, match="warm it up"):
                model.train()(torch.ones(2, 4))
        with gpu.capturing(), pytest.raises(ps.ShardError, match="data axis"), private_random(group.rank, GPU):
            pass

    run(body, 3)


def captured(model, x, upstream):
    """The graph of a forward and a backward pass, with the tensors that it fills."""

    def step():
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, list(model.parameters()), upstream[..., : y.shape[-1]])

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        [step() for _ in range(3)]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        return graph, step(), step


@pytest.mark.gpu
@needs_cuda_build
@pytest.mark.parametrize("backend", ["gloo+cuda", "nccl"])
def test_a_graph_replays_a_sharded_model(backend):
    def body(group):
        model, plan = nn.Sequential(nn.Linear(4, 7), nn.Tanh()), {"0": ps.nn.Column()}
        x = torch.randn(3, 4, device="cuda")
        if backend == "nccl":  # gloo's calls cannot be captured, so its model makes none
            model = nn.Sequential(nn.Embedding(11, 4), *model, nn.Linear(7, 5))
            plan, x = {"0": ps.nn.Vocab(), "1": ps.nn.Column(), "3": ps.nn.Row()}, torch.randint(11, (3,)).cuda()
        ps.parallelize(model, ps.Mesh([0, 1], device_type="cuda"), plan)
        graph, results, step = captured(model, x, torch.randn(3, 7, device="cuda"))
        x.copy_(x.flip(0))
        graph.replay()
        assert_close(results, step())

    run(body, 2, backend=backend)

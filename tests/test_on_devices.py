"""Whole features on a device: on GPUs under `make test-gpu`, and with the same bodies on CPUs everywhere else.

The dense model is always on the CPU, in float64. Where the sharded one is narrower, it may be wrong by no more than a
few times what plain torch is wrong by, on the same device and in the same dtype.
"""

import copy
import importlib.util
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from harness import device_for, run, unchecked
from torch import nn
from torch.testing import assert_close
from toy_model import batch, build, plan, train_dense

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE

PLACES = [pytest.param(("simulator", 3), id="simulator"), pytest.param(("gloo", 3), id="gloo", marks=pytest.mark.slow)]
PLACES += [
    pytest.param((backend, count), id=f"{backend}-{count}", marks=pytest.mark.gpu)
    for backend, count in [("simulator+cuda", 3), ("gloo+cuda", 3), ("nccl", 1), ("nccl", 2), ("nccl", 3)]
]


class Place(NamedTuple):
    """A back end and its number of replicas. Only NCCL needs a GPU for each."""

    backend: str
    replicas: int

    @property
    def device(self):
        return device_for(self.backend)


@pytest.fixture(params=PLACES)
def place(request):
    return Place(*request.param)


def on_each(place, body):
    """Each replica's `body(mesh, device)`, brought to the CPU."""
    device = place.device

    def replica(_):
        result = body(ps.Mesh.from_shape((-1,), ("tensor",), device), device)
        return torch.utils._pytree.tree_map(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, result)

    return run(replica, place.replicas, backend=place.backend)


def sharded(model, mesh, *styles):
    ps.parallelize(model, mesh, *styles)
    assert {parameter.device.type for parameter in model.parameters()} == {mesh.device_type}
    return model


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def assert_as_accurate(actual, plain, exact):
    for ours, theirs, truth in zip(actual, plain, exact):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        error, allowed = ((x.cpu().double() - truth).norm() for x in (ours, theirs))
        assert error <= 4 * allowed


def test_training_on_a_tensor_axis_and_on_a_data_axis(place):
    dense = build()
    expected = train_dense(dense, adam(dense), range(3), 0.5), dict(dense.state_dict())

    def body(_, device):
        results = []
        for shape in ((1, -1), (-1, 1)):
            mesh = ps.Mesh.from_shape(shape, ("data", "tensor"), device)
            model = sharded(build(), mesh, plan())
            step = ps.training_model(model, adam(model), mesh, max_grad_norm=0.5, accumulation_steps=2)
            results.append(([step(*batch(i)) for i in range(3)], ps.full_state_dict(model)))
            ps.testing.assert_replicas_agree(model)
        return results

    assert_close(on_each(place, body), [[expected] * 2] * place.replicas)


def test_dropout_is_shared_on_replicated_tensors_and_private_on_split_ones(place):
    def body(mesh, device):
        model = nn.Sequential(nn.Dropout(), nn.Linear(64, 384), nn.Dropout(), nn.Linear(384, 64), nn.Dropout())
        masks = []
        for dropout in sharded(model, mesh, unchecked({"1": ps.nn.Column(), "3": ps.nn.Row()}))[::2]:
            dropout.register_forward_hook(lambda _, __, y: masks.append(y[:, :64] == 0))
        for _ in range(2):
            model(torch.ones(4, 64, device=device))
        return torch.stack(masks)

    first, *others = masks = on_each(place, body)
    assert all(0.3 < mask.float().mean() < 0.7 for own in masks for mask in own)
    assert not any(map(torch.equal, first[:3], first[3:]))
    for other in others:
        assert list(map(torch.equal, first, other)) == [True, False, True] * 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_draws_the_same_masks_again(place, reentrant):
    def body(mesh, device):
        results = []
        for option in (None, reentrant):
            model = sharded(build(dropout=0.3, reentrant=option), mesh, plan())
            step = ps.training_model(model, adam(model), mesh)
            results.append(([step(*batch(i)) for i in range(2)], ps.full_state_dict(model)))
            ps.testing.assert_replicas_agree(model)
        return results

    for plain, checkpointed in on_each(place, body):
        assert_close(checkpointed, plain)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 70), nn.Linear(32, 70), nn.Linear(70, 24)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


GATED = {"gate": ps.nn.Column(), "up": ps.nn.Column(), "down": ps.nn.Row()}


def derivatives(model, forward, x, upstream):
    """The output, the input's gradient, and the weights' dense gradients."""
    y = forward(x := x.clone().requires_grad_())
    y.backward(upstream.to(y))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.grad)
    return [y.detach(), x.grad, *(grad for name, grad in ps.full_state_dict(model).items() if "weight" in name)]


def test_autocast(place):
    dense, x, upstream = Gated(), torch.randn(16, 32), torch.randn(16, 24)
    dtype = torch.float16 if place.device == "cuda" else torch.bfloat16  # each device's default

    def narrow(model, device):
        return derivatives(model, torch.autocast(device, dtype)(model.__call__), x.to(device), upstream)

    exact = derivatives(wide := copy.deepcopy(dense).double(), wide, x.double(), upstream)
    plain = narrow(copy.deepcopy(dense).to(place.device), place.device)
    for actual in on_each(place, lambda mesh, device: narrow(sharded(copy.deepcopy(dense), mesh, GATED), device)):
        assert actual[0].dtype == dtype
        assert_as_accurate(actual, plain, exact)


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="one graph needs torch 2.13")
def test_compiling(place):
    dense, x, upstream = Gated().double(), torch.randn(16, 32).double(), torch.randn(16, 24)
    has_triton = torch.backends.cuda.is_built() and importlib.util.find_spec("triton") is not None
    compiler = "inductor" if has_triton and place in [("nccl", 1), ("nccl", 2)] else "aot_eager"  # inductor is slow

    def body(mesh, device):
        model = sharded(copy.deepcopy(dense), mesh, GATED)
        return derivatives(model, torch.compile(model, fullgraph=True, backend=compiler), x.to(device), upstream)

    torch.compiler.reset()
    assert_close(on_each(place, body), [derivatives(dense, dense, x, upstream)] * place.replicas)


def test_a_meta_model_loads_into_shards_and_a_run_resumes(place, tmp_path):
    ps.save(dense := build(dropout=0.3), tmp_path / "dense")

    def body(mesh, device):
        def loaded(resume):
            with torch.device("meta"):
                model = build(dropout=0.3)
            ps.load(ps.parallelize(model, mesh, plan()), tmp_path / "dense")
            optimizer = adam(model)
            if resume:
                ps.load(model, tmp_path / "run", optimizer)
            assert {parameter.device.type for parameter in model.parameters()} == {device}
            return model, optimizer, ps.training_model(model, optimizer, mesh)

        model, optimizer, step = loaded(resume=False)
        start = ps.full_state_dict(model)
        step(*batch(0))
        ps.save(model, tmp_path / "run", optimizer)
        saved, went_on = ps.full_state_dict(model), (step(*batch(1)), ps.full_state_dict(model))
        model, _, step = loaded(resume=True)
        return start, saved, went_on, (step(*batch(1)), ps.full_state_dict(model))

    results = on_each(place, body)
    ps.load(reloaded := build(), tmp_path / "run")
    for start, saved, went_on, resumed in results:
        assert_close((start, saved), (dense.state_dict(), reloaded.state_dict()), rtol=0, atol=0)
        assert_close(resumed, went_on)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ring_attention(place, dtype):
    *inputs, upstream = (torch.randn(2, heads, 37, 16).to(dtype) for heads in (4, 2, 2, 4))

    def results(attend, inputs, upstream):
        leaves = [x.clone().requires_grad_() for x in inputs]
        return [y := attend(*leaves), *torch.autograd.grad(y, leaves, upstream.to(y))]

    def dense(query, *others):
        return F.scaled_dot_product_attention(query, *(x.repeat_interleave(2, 1) for x in others), is_causal=True)

    def body(mesh, device):
        *own, grad = (x.tensor_split(mesh.size(), 2)[mesh.rank].to(device) for x in (*inputs, upstream))
        return results(lambda *leaves: ps.nn.ring_attention(*leaves, mesh, is_causal=True), own, grad)

    assert_as_accurate(
        [torch.cat(parts, 2) for parts in zip(*on_each(place, body))],
        results(dense, [x.to(place.device) for x in inputs], upstream),
        results(dense, [x.double() for x in inputs], upstream),
    )


@pytest.mark.slow
def test_a_transformers_model_loads_trains_generates_and_saves(place, tmp_path):
    from hf_models import IDS, Causal, tiny  # which skips without transformers

    (dense := tiny("llama").double()).save_pretrained(tmp_path / "in")
    tokens = dense.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=3, do_sample=False)
    (loss := dense(IDS, labels=IDS).loss).backward()
    torch.optim.SGD(dense.parameters(), lr=0.1).step()
    ids = IDS.clone()

    def body(mesh, device):
        model = ps.hf.from_pretrained(Causal, tmp_path / "in", mesh, dtype=torch.float64)
        assert {parameter.device.type for parameter in model.parameters()} == {device}
        own = ids.to(device)
        tokens = model.generate(own, attention_mask=torch.ones_like(own), max_new_tokens=3, do_sample=False)
        loss = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh)(ids, labels=ids)
        ps.hf.save_pretrained(model, tmp_path / "out")
        return tokens, loss.float()

    # The model computes its norms, its rotary tables and its loss in float32, so that is the precision to compare in.
    assert_close(on_each(place, body), [(tokens, loss.float())] * place.replicas)
    saved = Causal.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert_close(saved.state_dict(), dense.float().state_dict())

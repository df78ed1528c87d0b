"""Checks for your own tests."""

from __future__ import annotations

import copy
import hashlib
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn

from .collectives.errors import ShardValueError
from .collectives.group import Group
from .collectives.launch.pool import run_replicas
from .collectives.membership import world
from .layout.mesh import Mesh, exchange_over
from .nn.record import record_of
from .nn.styles import Style
from .plans.parallelize import parallelize
from .training.batches import map_tensors

__all__ = ["assert_matches_dense", "assert_replicas_agree"]

# Allowed error, as a fraction of the dense tensor's largest value.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_Results = Mapping[str, "Tensor | None"]


def assert_matches_dense(
    make_model: Callable[[], nn.Module],
    inputs: Any,
    replicas: int,
    plan: Mapping[str, Style] | None = None,
    *,
    backend: str = "simulator",
    dtype: torch.dtype = torch.float64,
    tolerance: float | None = None,
) -> None:
    """Check that the model, sharded by `plan`, gives the dense outputs, gradients and one SGD update.

    The model runs in eval mode, with random upstream gradients. The first thing that differs is named.
    A model that `make_model` builds from sharded layers is compared with itself on one replica.

    Args:
        inputs: a tensor, a tuple of arguments or a dict of keyword arguments.
        tolerance: the error allowed, as a fraction of each dense tensor's largest value. By default it suits
            `dtype`, or the outputs' dtype if that is narrower: 1e-9 for float64 and 1e-4 for float32.

    >>> def mlp():
    ...     return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5))
    >>> ps.testing.assert_matches_dense(mlp, torch.randn(2, 4), 3, {"0": ps.nn.Column(), "2": ps.nn.Row()})
    """
    if isinstance(make_model, nn.Module):
        raise ShardValueError("make_model must be a function that builds the model, as in lambda: MyModel()")
    if dtype not in _TOLERANCES:
        raise ShardValueError(f"dtype must be one of {list(_TOLERANCES)}, got {dtype}")
    (expected,) = run_replicas(_measure, 1, make_model, inputs, None, dtype, False)
    if tolerance is None:
        dtypes = [dtype, *(x.dtype for name, x in expected.items() if x is not None and name.startswith("output"))]
        tolerance = max(_TOLERANCES.get(each, 0.0) for each in dtypes)
    sharded = run_replicas(_measure, replicas, make_model, inputs, plan, dtype, True, backend=backend)
    for rank, actual in enumerate(sharded):
        _compare(actual, expected, rank, replicas, tolerance)


def _measure(
    group: Group, make_model: Callable[[], nn.Module], inputs: Any, plan: Any, dtype: torch.dtype, shard: bool
) -> _Results:
    device = torch.device("cuda" if group.backend == "nccl" else "cpu")
    model = make_model()
    model = model if record_of(model).specs else copy.deepcopy(model)  # it may be one that the replicas share
    model.to(device, dtype).eval()
    if shard and (plan is not None or not record_of(model).specs):
        parallelize(model, Mesh.from_shape((-1,), ("tensor",)), plan)
    leaves: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}

    def prepare(x: Tensor, path: str) -> Tensor:
        if not x.is_floating_point():
            return x.to(device)
        return leaves.setdefault(path, x.detach().to(device, dtype).requires_grad_()).clone()

    inputs = map_tensors(prepare, inputs, "inputs")
    args = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
    output = model(**inputs) if isinstance(inputs, Mapping) else model(*args)
    map_tensors(lambda x, path: outputs.setdefault(path, x), output, "output")
    if not outputs:
        raise ShardValueError("the model's output holds no tensor to compare")
    results: dict[str, Tensor | None] = {path: x.detach() for path, x in outputs.items()}
    generator = torch.Generator().manual_seed(0)
    trained = [x for x in outputs.values() if x.requires_grad]
    torch.autograd.backward(trained, [torch.randn(x.shape, generator=generator).to(x) for x in trained])

    specs = record_of(model).specs

    def dense(parameter: Tensor, value: Tensor | None) -> Tensor | None:
        return specs[parameter].gather(value) if value is not None and parameter in specs else value

    results.update({f"the gradient of {name}": dense(p, p.grad) for name, p in model.named_parameters()})
    results.update({f"the gradient of {path}": x.grad for path, x in leaves.items()})
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    results.update({f"the updated {name}": dense(p, p.detach()) for name, p in model.named_parameters()})
    return {name: None if value is None else value.cpu() for name, value in results.items()}


def _compare(actual: _Results, expected: _Results, rank: int, replicas: int, tolerance: float) -> None:
    def size(x: Tensor | None) -> float:
        return float(x.double().nan_to_num(0, 0, 0).abs().max()) if x is not None and x.numel() else 0.0

    # A gradient that is zero in theory, as a key bias's is, holds the rounding errors of the larger ones.
    floor = 0.01 * max((size(x) for name, x in expected.items() if name.startswith("the gradient")), default=0)
    for name in {**expected, **actual}:
        ours, theirs = actual.get(name), expected.get(name)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            found, wanted = ("missing" if x is None else f"of shape {tuple(x.shape)}" for x in (ours, theirs))
            if found != wanted:
                raise AssertionError(f"{name} is {found} on replica {rank}, but {wanted} in the dense model")
            continue
        ours, theirs = ours.double(), theirs.double()
        allowed = tolerance * max(size(theirs), 0.0 if name.startswith("output") else floor)
        factors = {1.0: "", float(replicas): f"{replicas} times", 1 / replicas: f"1/{replicas} of"}
        close = [f for f in factors if torch.allclose(ours / f, theirs, rtol=0, atol=allowed, equal_nan=True)]
        if 1.0 not in close:
            hint = (
                f". It is {factors[close[0]]} the dense value, so it is off by the replica count: a sum over the "
                "replicas is missing, or done twice"
                if close
                else ". If the model computes parts in float32, pass tolerance=1e-4"
                if torch.allclose(ours, theirs, rtol=0, atol=1e-4 * size(theirs))
                else ""
            )
            raise AssertionError(
                f"{name} differs from the dense model's on replica {rank} of {replicas}, by up to "
                f"{float((ours - theirs).abs().max()):.3g} where {allowed:.3g} is allowed{hint}"
            )


def assert_replicas_agree(model: nn.Module) -> None:
    """Check that each parameter has the same bits on all replicas that should share it. All must call this.

    Those are the replicas of the model's mesh, or all of them if it has none. If any differ, all raise.
    """
    mesh, specs = record_of(model).mesh or Mesh(world().ranks), record_of(model).specs
    blocks = {name: specs[p].mesh.rank if p in specs else -1 for name, p in model.named_parameters()}
    mine = {name: [blocks[name], _digest(p)] for name, p in model.named_parameters()}
    told = exchange_over(mesh, mine)
    for name in {name: None for theirs in told for name in theirs}:
        first: dict[int, tuple[int, str]] = {}
        for rank, theirs in zip(mesh.ranks, told):
            block, digest = theirs.get(name, (-1, "missing"))
            other, known = first.setdefault(block, (rank, digest))
            if digest != known:
                raise AssertionError(
                    f"{name} differs between replicas {other} and {rank}. Usual causes: different initial weights "
                    "or batches, a gradient that was not summed or averaged, or clipping by a local norm"
                )


def _digest(x: Tensor) -> str:
    data = torch.empty(x.numel(), dtype=x.dtype).copy_(x.detach().flatten())
    return hashlib.blake2b(data.view(torch.uint8).numpy().data if len(data) else b"", digest_size=8).hexdigest()

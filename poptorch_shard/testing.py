"""Checks for your own tests."""

from __future__ import annotations

import copy
import hashlib
import re
from contextlib import nullcontext
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .checkpoint.shares import dense_value
from .collectives.cuts import host_bytes
from .collectives.errors import ShardValueError, check_count
from .collectives.group import Group
from .collectives.launch.pool import run_replicas
from .collectives.membership import world
from .layout.mesh import Mesh, exchange_over
from .nn.styles import Style
from .parameters import fsdp
from .parameters.optimizers import without_comparison
from .parameters.record import record_of
from .plans.parallelize import parallelize
from .plans.start import attach_streams
from .plans.transformers.pretrained import has_pretrained
from .steps import inference_model, training_model
from .training.batches import Batch
from .training.weighting.results import loss_of
from .trees import leaves, map_tensors

__all__ = ["assert_matches_dense", "assert_replicas_agree"]

# Allowed error, as a fraction of the dense tensor's largest value.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_DRAWS = ("bernoulli", "rand", "randn", "normal", "uniform", "multinomial", "gumbel_softmax")
# Where functions other than the dropouts take a rate: its place among the arguments, and its name.
_DROPOUT_RATES = {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}
_Results = Mapping[str, "Tensor | None"]


class _Case(NamedTuple):
    """What both the dense and the sharded model are put through."""

    make_model: Callable[[], nn.Module]
    inputs: Any
    plan: Mapping[str, Style] | None
    dtype: torch.dtype
    training: bool
    data_replicas: int
    step_options: dict[str, Any]
    finds_plan: bool


def assert_matches_dense(
    make_model: Callable[[], nn.Module],
    inputs: Any,
    replicas: int,
    plan: Mapping[str, Style] | None = None,
    *,
    backend: str = "simulator",
    dtype: torch.dtype = torch.float64,
    tolerance: float | None = None,
    training: bool = False,
    data_replicas: int = 1,
    loss_fn: Callable[[Any], Tensor] | None = None,
    loss_weight: Callable[..., Any] | None = None,
    as_example: bool = False,
) -> None:
    """Check that the model, sharded by `plan`, gives the dense outputs, gradients and one SGD update.

    The gradients start from random upstream ones. The first thing that differs is named. A model that
    `make_model` builds from sharded layers is compared with itself on one replica.

    Args:
        inputs: a tensor, a tuple of arguments or a dict of keyword arguments.
        tolerance: the error allowed, as a fraction of each dense tensor's largest value. By default it suits
            `dtype`, or the outputs' dtype if that is narrower: 1e-9 for float64 and 1e-4 for float32.
        training: run in training mode, not eval mode. Dropout is off for the comparison, since the masks are not
            the dense model's; then it is on, and the replicas must agree with each other.
        data_replicas: add a data axis of this size, so that there are `data_replicas * replicas` in all. The outputs
            then come from `ps.inference_model`, and the gradients from a step of `ps.training_model`, which gets
            `loss_fn` and `loss_weight`. Pad the rows of the labels differently, to check how parts are weighted.
        as_example: with no `plan`, pass `inputs` to `ps.parallelize` as its `example_inputs`.

    >>> def mlp():
    ...     return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5))
    >>> ps.testing.assert_matches_dense(mlp, torch.randn(2, 4), 3, {"0": ps.nn.Column(), "2": ps.nn.Row()})
    """
    if isinstance(make_model, nn.Module):
        raise ShardValueError("make_model must be a function that builds the model, as in lambda: MyModel()")
    if dtype not in _TOLERANCES:
        raise ShardValueError(f"dtype must be one of {list(_TOLERANCES)}, got {dtype}")
    if check_count("data_replicas", data_replicas) == 1 and (loss_fn or loss_weight):
        raise ShardValueError("loss_fn and loss_weight are for the step on a data axis; pass data_replicas=2")
    options = {"loss_fn": loss_fn, "loss_weight": loss_weight}
    case = _Case(make_model, inputs, plan, dtype, training, data_replicas, options, as_example)
    count = data_replicas * replicas
    (expected,) = run_replicas(_measure, 1, case, False, False)
    if tolerance is None:
        measured = (x for name, x in expected.items() if x is not None and name.startswith(("output", "the loss")))
        tolerance = max(_TOLERANCES.get(each, 0.0) for each in (dtype, *(x.dtype for x in measured)))
    for rank, actual in enumerate(run_replicas(_measure, count, case, True, False, backend=backend)):
        _compare(actual, expected, rank, replicas, tolerance)
    first, *others = run_replicas(_measure, count, case, True, True, backend=backend) if training else [{}]
    for rank, actual in enumerate(others, 1):
        try:
            _compare(actual, first, rank, replicas, tolerance)
        except AssertionError as error:
            raise AssertionError(
                f"with dropout on, {re.split(' differs | is ', str(error))[0]} differs between replicas 0 and {rank}. "
                "Dropout on a replicated tensor between a column and a row layer needs ps.nn.shared_random()"
            ) from None


def _measure(group: Group, case: _Case, shard: bool, dropout: bool) -> _Results:
    device = torch.device("cuda" if group.backend == "nccl" else "cpu")
    model = case.make_model()
    model = model if record_of(model).specs else copy.deepcopy(model)  # it may be one that the replicas share
    model.to(device, case.dtype).train(case.training)
    shape = (case.data_replicas, -1) if case.data_replicas > 1 else (-1,)
    mesh = Mesh.from_shape(shape, ("data", "tensor")[-len(shape) :]) if shard else None
    tracked: dict[str, Tensor] = {}

    def prepare(x: Tensor, path: str) -> Tensor:
        if not x.is_floating_point() or case.data_replicas > 1:
            return x.to(device, case.dtype if x.is_floating_point() else x.dtype)
        return tracked.setdefault(path, x.detach().to(device, case.dtype).requires_grad_()).clone()

    inputs = map_tensors(prepare, case.inputs, "inputs")
    if mesh is not None and (case.plan is not None or not record_of(model).specs):
        parallelize(model, mesh, case.plan, example_inputs=inputs if case.plan is None and case.finds_plan else None)
    elif mesh is not None:
        attach_streams(model)
    args = inputs if isinstance(inputs, (tuple, list)) else () if isinstance(inputs, Mapping) else (inputs,)
    batch = Batch(tuple(args), dict(inputs) if isinstance(inputs, Mapping) else {})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    masks = nullcontext() if dropout or not case.training else _WithoutDropout(case.data_replicas > 1)
    with without_comparison(), masks:
        if case.data_replicas > 1:
            results = _through_steps(model, batch, optimizer, mesh, case)
        else:
            results = _from_random_gradients(model, batch, optimizer)
    results.update({f"the gradient of {name}": p.grad for name, p in model.named_parameters()})
    results.update({f"the gradient of {path}": x.grad for path, x in tracked.items()})
    results.update({f"the updated {name}": p for name, p in model.named_parameters()})
    return {name: None if value is None else dense_value(value) for name, value in results.items()}


def _outputs(output: Any) -> dict[str, Any]:
    found = {path: x for path, x in leaves(output, "output").items() if isinstance(x, Tensor)}
    if not found:
        raise ShardValueError("the model's output holds no tensor to compare")
    return found


def _from_random_gradients(model: nn.Module, batch: Batch, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    outputs, generator = _outputs(model(*batch.args, **batch.kwargs)), torch.Generator().manual_seed(0)
    trained = [x for x in outputs.values() if x.requires_grad]
    torch.autograd.backward(trained, [torch.randn(x.shape, generator=generator).to(x) for x in trained])
    outputs = {path: x.detach().clone() for path, x in outputs.items()}  # one may be a weight
    optimizer.step()
    return outputs


def _through_steps(
    model: nn.Module, batch: Batch, optimizer: torch.optim.Optimizer, mesh: Mesh | None, case: _Case
) -> dict[str, Any]:
    """On a mesh, by our steps; else by plain torch."""
    options = case.step_options
    with torch.no_grad():
        forward = model.eval() if mesh is None else inference_model(model, mesh, loss_weight=options["loss_weight"])
        outputs = _outputs(forward(*batch.args, **batch.kwargs))
    model.train(case.training)
    if mesh is not None:
        loss = training_model(model, optimizer, mesh, **options)(*batch.args, **batch.kwargs)
    else:
        loss = loss_of(model(*batch.args, **batch.kwargs), options["loss_fn"], has_pretrained(model))
        loss.backward()
        optimizer.step()
    return {**outputs, "the loss": loss}


class _WithoutDropout(TorchFunctionMode):
    """Sets the rate to 0 in torch's dropout and attention functions, through which the modules go too."""

    def __init__(self, is_split: bool) -> None:
        super().__init__()
        self._is_split = is_split

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if self._is_split and name.rstrip("_").replace("_like", "") in _DRAWS:
            raise ShardValueError(
                f"the model calls {name}, and data replicas cannot draw the dense model's random numbers; "
                "check it without training=True, or without data_replicas"
            )
        place, keyword = _DROPOUT_RATES.get(name, (1, "p") if "dropout" in name else (None, None))
        if place is not None and len(args) > place:
            args = (*args[:place], 0.0, *args[place + 1 :])
        elif keyword is not None:
            kwargs[keyword] = 0.0
        return func(*args, **kwargs)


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
    fsdp.reshard(model)
    mesh, specs = record_of(model).mesh or Mesh(world().ranks), record_of(model).specs

    def block(p: Tensor) -> str:
        return str([specs[p].mesh.rank if p in specs else -1, *(group.rank() for group in fsdp.splitting_groups(p))])

    mine = {name: [block(p), _digest(fsdp.local_part(p))] for name, p in model.named_parameters()}
    told = exchange_over(mesh, mine)
    for name in {name: None for theirs in told for name in theirs}:
        first: dict[str, tuple[int, str]] = {}
        for rank, theirs in zip(mesh.ranks, told):
            part, digest = theirs.get(name, ("[-1]", "missing"))
            other, known = first.setdefault(part, (rank, digest))
            if digest != known:
                raise AssertionError(
                    f"{name} differs between replicas {other} and {rank}. Usual causes: different initial weights "
                    "or batches, a gradient that was not summed or averaged, or clipping by a local norm"
                )


def _digest(x: Tensor) -> str:
    return hashlib.blake2b(host_bytes(x), digest_size=8).hexdigest()

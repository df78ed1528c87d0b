"""Compares a model that has been sharded with the dense one that it was made from."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Container, Iterator, Mapping, NoReturn

from torch import Tensor, nn

from ...analysis.rehearsal import Communicates
from ...compat.torch import HOOK_TABLES, hooks_of
from ...layout.placements import chunk_sizes
from ...layout.sections import Sections
from ...nn import heads
from ...nn.key_heads import output_shares
from ...nn.layers import ParallelLayer
from ...parameters.notes import note_of
from ...parameters.record import full_name
from ..transformers.styles import Attention
from ..wrappers import bare
from .calls import ModelCall
from .comparison import Comparison, Cuts, Difference, Form, SplitValue, Take, take_all, take_spans
from .layers import Layer, sealed_parts

Ints = Mapping[str, Mapping[str, int]]  # the int attributes of modules, by path and name


def int_attributes(model: nn.Module) -> Ints:
    """Those of the bare model."""
    modules = bare(model).named_modules()
    return {path: {name: value for name, value in vars(each).items() if type(value) is int} for path, each in modules}


@contextmanager
def as_dense(model: nn.Module, ints: Ints) -> Iterator[None]:
    """In this block the modules have the attributes from before the plan, or else those ints, and no hooks."""
    with ExitStack() as stack:
        for path, module in model.named_modules():
            stack.callback(object.__setattr__, module, "__dict__", own := vars(module))
            no_hooks = {table: type(own[table])() for table in HOOK_TABLES}
            object.__setattr__(
                module, "__dict__", {**own, **no_hooks, **note_of(module).dense_attributes, **ints.get(path, {})}
            )
        yield


def difference_from_dense(
    model: nn.Module, layers: Mapping[str, Layer], call: ModelCall, form: Form, dense: Ints | None = None
) -> Difference | None:
    def rehearse() -> Comparison | None:
        with suppress(Exception), as_dense(model, dense or {}):  # as for inputs that hold this replica's cache
            return Comparison(model, layers, call, form)
        return None

    if (first := rehearse()) is None or (found := first.difference()) is None or not found.is_certain:
        return None
    return found if (second := rehearse()) is not None and first.repeats(second) else None


def sharded_form(
    model: nn.Module, layers: Mapping[str, Layer], position: int, by_request: set[str], keys: Container[int] = ()
) -> Form:
    """What the sharded model does on the replica at `position`, with the hooks of these `keys` too."""
    form, modules = Form(), dict(model.named_modules())
    sealed = sealed_parts(model)
    lenders = {part: path for path, module in modules.items() for part in note_of(module).lent_parts}
    hooks: list[Any] = []
    for path, module in (each for each in modules.items() if each[1] not in sealed):
        if isinstance(module, ParallelLayer):
            form.compares_output &= module.sequence_dim is None
            if path in layers or module.sequence_dim is not None:
                form.layers[path] = _cuts_of(module, layers.get(path), position, path in by_request)
        elif isinstance(vars(module).get("shares"), Sections):  # a norm that sums over the replicas
            form.layers[path] = _cuts_of_norm(module, position)
        else:
            for name, spec in note_of(module).specs.items():
                own = partial(take_spans, spec.split.dim, spec.split.spans(position))
                form.tensors[full_name(path, name)] = SplitValue(lenders.get(module, path), own)
        for kind in ("forward_pre", "forward"):
            hooks += [
                (module, kind, *item)
                for item in hooks_of(module, kind).items()
                if item[0] in keys or _shapes_heads(item[1])
            ]

    if form.compares_output:  # with a split sequence, all work between the layers is split
        form.summed = [path for path, module in modules.items() if _sums_its_forward(module)]

    ends = [module for module in modules.values() if note_of(module).is_written_for_shares]

    def make_dense() -> None:
        for module in ends:
            vars(module)["forward"] = _end_comparison

    def make_local() -> None:
        make_dense()
        for module, kind, key, hook in hooks:
            hooks_of(module, kind)[key] = hook

    form.make_dense, form.make_local = make_dense, make_local
    return form


def _end_comparison(*_: object, **__: object) -> NoReturn:
    """Code that the user has written for a replica's share is local by request, as a collective is."""
    raise Communicates


def _sums_its_forward(module: nn.Module) -> bool:
    note, has_layers = note_of(module), (isinstance(each, ParallelLayer) for each in module.modules())
    return note.summed_over is not None and any(p.requires_grad for p in module.parameters()) and not any(has_layers)


def _shapes_heads(hook: Any) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", None) in (heads.__name__, Attention.__module__)


def _cuts_of_norm(norm: Any, position: int) -> Cuts:
    taken, given = norm.shares.spans(position), output_shares(norm).spans(position)
    return Cuts(partial(take_spans, -1, taken), partial(take_spans, -1, given))


def _cuts_of(module: Any, layer: Layer | None, position: int, stays_whole: bool) -> Cuts:
    def own_positions(x: Tensor) -> Tensor:
        sizes = chunk_sizes(x.shape[module.sequence_dim], module.mesh.size())
        return x.narrow(module.sequence_dim, sum(sizes[:position]), sizes[position])

    sequence: Take = take_all if module.sequence_dim is None else own_positions
    if layer is None:
        return Cuts(output=sequence)
    features = partial(take_spans, layer.dim, output_shares(module).spans(position))
    if hasattr(module, "input_is_sharded"):
        return Cuts(features if module.input_is_sharded else take_all, sequence, module.input_is_sharded)
    return Cuts(sequence, take_all if module.gather_output or stays_whole else features)

"""Compares a replica's form of a model with the dense one, in two rehearsals.

Each split layer gives made-up values, of which the replica's form gets its share. A plan is right if each such layer
then receives, in that form, its share of what it receives in the dense one. This needs no rule for any operator.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from ...analysis.rehearsal import Communicates, Rehearsal
from ...analysis.values import made_up_weight
from ...collectives.cuts import Range, Shape
from ...collectives.errors import ShardError
from ...compat.torch import is_reentrant_checkpoint, own_tensors, without_dispatch_modes
from ..paths import named_values
from .calls import ModelCall, activations_in
from .layers import Layer
from .stand_ins import output_of, staged, whole_layers

Take = Callable[[Tensor], Tensor]  # a replica's share of a dense tensor
Hooked = Tuple[Tuple[str, bool, bool], ...]  # paths of modules, and whether hooks see their output and their keywords
_MARK = "summed_module"
_SAMPLE = 4093  # about this many elements of each tensor are compared


def take_spans(dim: int, spans: Sequence[Range], x: Tensor) -> Tensor:
    """These pieces of `x`, joined."""
    return torch.cat([x.narrow(dim, *span) for span in spans], dim)


def take_all(x: Tensor) -> Tensor:
    """The share of a replicated tensor."""
    return x


class Cuts(NamedTuple):
    """What a split layer takes and gives on one replica."""

    input: Take = take_all
    output: Take = take_all
    is_row: bool = False  # whether its input is split work


class SplitValue(NamedTuple):
    """A split parameter or buffer, which is a plain shard while the module at `lender` runs."""

    lender: str
    take: Take


@dataclass
class Form:
    """How one replica's model differs from the dense one. All keys are paths."""

    layers: dict[str, Cuts] = field(default_factory=dict)
    tensors: dict[str, SplitValue] = field(default_factory=dict)
    make_dense: Callable[[], None] = lambda: None  # each of these changes attributes or hooks, for one rehearsal
    make_local: Callable[[], None] = lambda: None
    compares_output: bool = True
    summed: Sequence[str] = ()  # the modules whose `forward` counts as split work
    hooked: Hooked = ()  # the modules that must take and give whole tensors


class Difference(Exception):
    """The replica's form does not do what the dense one does.

    Attributes:
        layer: the last split layer that it called.
        is_error: whether the model's code raised.
        is_certain: false if nothing could be compared, which proves a plan neither right nor wrong.
        hooked: the module at whose boundary this showed, if any.
    """

    layer = ""
    is_certain, is_error = True, False
    hooked: str | None = None


class _Seen(NamedTuple):
    what: str
    shape: Shape
    sample: Tensor
    output_shape: Shape = ()

    @classmethod
    def of(cls, what: str, x: Tensor, output_shape: Shape = ()) -> _Seen:
        sample = x.detach().flatten()[:: x.numel() // _SAMPLE | 1]
        return cls(what, tuple(x.shape), sample.to("cpu", copy=True), output_shape)

    def check(self, other: _Seen) -> None:
        """Raise unless `other` saw the same."""
        what = self.what
        if what != other.what:
            raise Difference(f"it comes to {other.what} where the dense model comes to {what}")
        if self.shape != other.shape:
            raise Difference(f"{what} has the shape {other.shape} in place of {self.shape}")
        tolerance = 2e-2 if self.sample.element_size() <= 2 else 1e-3
        dense, own = (
            torch.view_as_real(each.sample.to(torch.complex128)).nan_to_num(0, 0, 0) for each in (self, other)
        )
        if (dense - own).norm() > tolerance * dense.norm():
            raise Difference(f"{what} has other values than in the dense model")


class Comparison:
    """The dense rehearsal of a call, for a form. It raises whatever the model does."""

    def __init__(self, model: nn.Module, layers: Mapping[str, Layer], call: ModelCall, form: Form) -> None:
        self._model, self._layers, self._call, self._form = model, layers, call, form
        self._seen: list[_Seen] = []
        self._count, self._last, self._is_complete = 0, "", False
        self._kept: dict[str, _Seen] = {}
        self._dense = Rehearsal(model, call.device)
        try:
            outputs, self._kept = self._run(self._dense, False)
        except Communicates:  # the user's own collectives are local by request, so what follows is not compared
            return
        self._seen += [_Seen.of("the output", x) for x in outputs if form.compares_output]
        self._is_complete = True

    def difference(self) -> Difference | None:
        """The first thing that the replica's form does otherwise, if any can be told."""
        own, found = Rehearsal(self._model, self._call.device), None
        try:
            outputs, kept = self._run(own, True)
            for x in outputs if self._form.compares_output else ():
                self._expected().check(_Seen.of("the output", x))
                _refuse_marks(x, "the output")
            for name in kept.keys() & self._kept.keys():
                if kept[name].shape == self._kept[name].shape:  # one of another shape may be this replica's cache
                    self._kept[name].check(kept[name])
        except (Communicates, ShardError):  # the second is how a collective ends where no replicas run
            pass
        except Difference as error:
            found = error
        except Exception as error:
            if self._is_complete:
                found = Difference(f"{own.path or 'it'} raises {type(error).__name__}: {str(error).strip():.200}")
                found.is_error = True
        if own.guesses != self._dense.guesses[: len(own.guesses)]:
            found = Difference("an operator reads a large weight, and gives another shape than in the dense model")
            found.is_certain = False
        if found is None:
            return None
        for (step, dense), (other, factors) in zip(self._dense.factors, own.factors):
            if step == other and repr(dense) != repr(factors):
                found.args = (f"{found}, after {step} got {str(factors)[1:-1]} in place of {str(dense)[1:-1]}",)
                break
        found.layer = self._last
        return found

    def repeats(self, other: Comparison) -> bool:
        """Whether two dense rehearsals saw the same. They do not if the model reads a clock or a global counter."""
        try:
            for mine, theirs in zip(self._seen, other._seen):
                mine.check(theirs)
        except Difference:
            return False
        return len(self._seen) == len(other._seen)

    def _run(self, rehearsal: Rehearsal, is_local: bool) -> tuple[list[Tensor], dict[str, _Seen]]:
        """The outputs, and the tensors that the call has kept as attributes."""
        form, stand_in = self._form, self._local_layer if is_local else self._dense_layer
        stand_ins = whole_layers(self._layers)
        stand_ins.update({path: partial(stand_in, path) for path in form.layers})
        with staged(rehearsal, self._call, stand_ins) as call:
            (form.make_local if is_local else form.make_dense)()
            for name, value in form.tensors.items():
                _lend(rehearsal, name, value if is_local else value._replace(take=take_all))
            for path in form.summed if is_local and torch.is_grad_enabled() else ():
                self._model.get_submodule(path).register_forward_hook(partial(_mark, path))
            for path, *sees in form.hooked:
                watch = partial(self._at_hook, path, is_local, sees)
                self._model.get_submodule(path).register_forward_hook(watch, with_kwargs=True)
            with rehearsal:
                before = named_values(self._model) if form.compares_output else {}
                outputs = activations_in(call(self._model))
            now = named_values(self._model) if form.compares_output else {}
        kept = {name: x for name, x in now.items() if x is not before.get(name) and not x.is_meta}
        return outputs, {name: _Seen.of(name, x) for name, x in kept.items()}

    def _at_hook(self, path: str, is_local: bool, sees: list[bool], _: nn.Module, *call: Any) -> None:
        args, kwargs, output = call
        named = [("input", x) for x in activations_in((args, kwargs if sees[1] else ()))]
        named += [("output", x) for x in activations_in(output) if sees[0]]
        with without_dispatch_modes():
            seen = [_Seen.of(f"its {side}", x) for side, x in named]
            try:
                for each in seen:
                    if is_local:
                        self._expected().check(each)
                    else:
                        self._seen.append(each)
            except Difference as difference:
                difference.hooked = path
                raise

    def _dense_layer(self, path: str, x: Tensor) -> Tensor:
        if not self._seen and self._form.layers[path].input is not take_all:
            raise ValueError("the model takes each replica's own share as its input")
        if path in self._layers:
            shape = self._layers[path].output_shape(x)
        else:  # an embedding, which adds a dim, or a norm
            shape = (*x.shape, *self._model.get_parameter(f"{path}.weight").shape[1:])
        self._seen.append(_Seen.of(f"the input of {path}", self._form.layers[path].input(x), shape))
        return self._output(path, len(self._seen), shape, x)

    def _local_layer(self, path: str, x: Tensor) -> Tensor:
        cuts, expected = self._form.layers[path], self._expected()
        self._last = path if cuts.is_row else self._last
        expected.check(_Seen.of(f"the input of {path}", x))
        if not cuts.is_row:
            _refuse_marks(x, f"the input of {path}")
        elif any(not hasattr(leaf, _MARK) for leaf in _leaves(x)):
            raise Difference(f"an input that needs a gradient reaches {path} through split work, where nothing sums it")
        self._last = path
        return cuts.output(self._output(path, self._count, expected.output_shape, x))

    def _output(self, path: str, number: int, shape: Shape, x: Tensor) -> Tensor:
        like = x if path in self._layers else x.new_empty(0, dtype=self._model.get_parameter(f"{path}.weight").dtype)
        return output_of(number, shape, like)

    def _expected(self) -> _Seen:
        if self._count == len(self._seen):
            raise Difference("it goes on where the dense model ends") if self._is_complete else Communicates()
        self._count += 1
        return self._seen[self._count - 1]


def _leaves(x: Tensor) -> Iterator[Tensor]:
    """The tensors that get a gradient from `x`, other than through a collective. Stand-ins pass none on."""
    nodes: list[Any] = [x.grad_fn] if x.grad_fn else []
    known: set[Any] = set()
    for node in nodes:  # which grows
        if hasattr(node, "variable"):
            yield node.variable
        elif not hasattr(node, "replicated_inputs") and not is_reentrant_checkpoint(node):  # which may hold layers
            nodes += (new := {each for each, _ in node.next_functions if each is not None} - known)
            known |= new


def _mark(path: str, _: nn.Module, __: object, output: Any) -> Any:
    """Make a module's output depend on a leaf that has its path."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return None
    setattr(leaf := output.new_zeros(()).requires_grad_(), _MARK, path)
    return output + leaf


def _refuse_marks(x: Tensor, what: str) -> None:
    for path in (getattr(leaf, _MARK) for leaf in _leaves(x) if hasattr(leaf, _MARK)):
        raise Difference(
            f"sum_gradients would multiply the gradients of {path}, which gives {what} and so is replicated work"
        )


def _lend(rehearsal: Rehearsal, full_name: str, value: SplitValue) -> None:
    """Give a tensor made-up values while its lender runs, so that only one block's take memory at a time."""
    path, _, name = full_name.rpartition(".")
    owner, lender = (rehearsal.model.get_submodule(each) for each in (path, value.lender))
    table = next((each for each in own_tensors(owner) if name in each), vars(owner))
    dense = table[name]

    def lend(*_: object) -> None:
        with without_dispatch_modes():
            table[name] = value.take(made_up_weight(name, dense, rehearsal.device))

    lender.register_forward_pre_hook(lend)
    lender.register_forward_hook(lambda *_: table.update({name: dense}))

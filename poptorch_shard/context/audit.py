"""Follows the tensors of a trial run, to see what a NaN cannot show: where a layer depends on a position's place.

Inside a *stage*, which will get only some of the positions, it objects to:

    torch.arange(length) * x, table[:length]      positions that are made up from the length
    position_ids.max(), input_ids.roll(1)         integers that are combined across positions
    x[:, -1], x[:, :4] = 0                        positions that are picked by their place
    anything but attention on the mask            which stays whole

Outside, it notes which stages' results the model's own code reads, and so needs whole.
"""

from __future__ import annotations

import inspect
from enum import IntEnum
from typing import Any, Hashable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}
_MOVES = {"roll", "flip", "sort", "argsort", "diff", "gather", "scatter", *_SCANS}  # of positions, within one shape
_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "pow", "rpow", "where", "masked_fill"}
_PICKS = {"getitem", "select", "narrow", "narrow_copy", "index_select", "gather", "take", "take_along_dim"}
_PICKS |= {"masked_select", "split", "split_with_sizes", "tensor_split", "chunk", "unbind"}
_WRITES_AT = {"setitem", "index_put"}  # these take an index, and the next a dim
_WRITES_ALONG = {"index_fill", "index_add", "index_copy", "index_reduce", "select_scatter", "slice_scatter"}
_WRITES_ALONG |= {"scatter", "scatter_add", "scatter_reduce"}
_INDEXING = _PICKS | _WRITES_AT | _WRITES_ALONG
_CASTS = {"to", "type", "type_as", "float", "contiguous"}
_COPIES = {*_CASTS, "clone", "detach", "cpu", "shape", "size", "numel"}
_FACTS = {"dtype", "device", "requires_grad", "ndim", "dim", "is_floating_point", "is_cuda", "is_cpu", "layout", "hash"}


class Kind(IntEnum):
    """What a tensor comes from. Of an op's inputs, the greatest counts."""

    OTHER = 0  # weights and constants
    COUNTED = 1  # nothing but the length
    INDEX = 2  # a stage's integer arguments
    DATA = 3  # a stage's floats
    MASK = 4


class Audit(TorchFunctionMode):
    """Watches one call on `length` positions. No other dim may have that size.

    Attributes:
        problems: a list to add to, while a stage runs; else None.
        read: the names under which tensors were `watch`ed, if code outside the stages has read them.
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.is_paused = length, False
        self.problems: list[str] | None = None
        self.read: set[Hashable] = set()
        self.leaked = False  # whether code outside has read any other tensor from inside
        self._kinds: dict[Tensor, Kind] = {}  # of the tensors in stages
        self._watched: dict[Tensor, tuple[Hashable, bool]] = {}
        self._made: set[Tensor] = set()
        self._picked: dict[Tensor, str] = {}  # by their place, each with the function that did so
        self._routed: set[Tensor] = set()  # rows in an order that their values have chosen, as for experts

    def enter(self, arguments: dict[Tensor, Kind], problems: list[str]) -> None:
        """A stage begins."""
        self._kinds.update(arguments)
        self.problems = problems

    def is_from_inside(self, x: Tensor) -> bool:
        """Whether a stage has computed `x` from its own positions."""
        return x in self._made

    def watch(self, x: Tensor, name: Hashable, may_change: bool = False) -> None:
        """Note if `x` is read outside: by more than a cast, or if it `may_change`, than work on each element."""
        self._watched[x] = name, may_change

    def name_of(self, x: object) -> Hashable:
        """The name under which `x` is watched, or None."""
        return self._watched.get(x, (None,))[0] if isinstance(x, Tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        name = (getattr(func.__self__, "__name__", "") if name == "__get__" else name).strip("_")
        if not self.is_paused and name not in _FACTS:
            inputs, results = _tensors([args, list((kwargs or {}).values())]), _tensors([out])
            if self.problems is None:
                self._outside(name, inputs, results)
            else:
                is_pick = self._picks_by_place(name, func, args, kwargs or {}, inputs, results) and not _is_our_call()
                self._follow_picks(name, is_pick, inputs, results, self.problems)
                self._inside(name, inputs, inputs[:1] if name == "setitem" else results, self.problems)
                dim = (kwargs or {}).get("dim", args[1] if len(args) > 1 else None)
                if name in _SCANS and type(dim) is int and inputs[0].ndim and inputs[0].shape[dim] == self.length:
                    self.problems.append(f"takes a {name} along the sequence")
        return out

    def _outside(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        for x in inputs:
            self.leaked |= x in self._made
            if x in self._watched:
                watched, may_change = self._watched[x]
                others = [each for each in inputs if self.name_of(each) != watched and self.length in each.shape]
                is_elementwise = name not in _MOVES and not others and all(y.shape == x.shape for y in results)
                if (is_elementwise and bool(results or name in ("shape", "size"))) if may_change else name in _CASTS:
                    self._watched.update(dict.fromkeys(results, (watched, may_change)))
                else:
                    self.read.add(watched)

    def _inside(self, name: str, inputs: list[Tensor], results: list[Tensor], problems: list[str]) -> None:
        kinds = list(map(self._kind_of, inputs))
        kind = max(kinds, default=Kind.OTHER)
        if kind == Kind.MASK and results and name not in _CASTS and not _is_our_call():
            problems.append(f"works on its attention mask, with {name}")
        if kind == Kind.INDEX and results and (name in _MOVES or any(self.length not in x.shape for x in results)):
            problems.append(f"combines the position_ids or tokens of several positions, with {name}")
        for x in results:
            own = kind
            if kind <= Kind.COUNTED and self.length in x.shape:
                own = Kind.DATA if "empty" in name or _is_our_call() else Kind.COUNTED if self._varies(x) else kind
            is_scaled = Kind.COUNTED in kinds and name in _ARITHMETIC
            if x.is_floating_point() and (own == Kind.COUNTED or is_scaled):
                problems.append("counts positions from the length of its input, and not from position_ids")
            self._kinds[x] = own
            if own in (Kind.INDEX, Kind.DATA) and not any(x is each for each in inputs):
                self._made.add(x)

    def _follow_picks(
        self, name: str, is_pick: bool, inputs: list[Tensor], results: list[Tensor], problems: list[str]
    ) -> None:
        """A pick does no harm while it is only kept, as a sliding window's cache keeps the last keys."""
        how = name if is_pick else next((self._picked[x] for x in inputs if x in self._picked), None)
        if how is not None and (name in _PICKS or name in _COPIES):
            self._picked.update(dict.fromkeys(results, how))
        elif how is not None:
            problems.append(f"picks positions by their place in its input, with {how}")

    def _picks_by_place(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], results: list[Tensor]
    ) -> bool:
        """Whether this call treats some positions of a stage's floats unlike others, whatever their values."""
        indices = [x for x in inputs[1:] if not x.is_floating_point()] if name in _INDEXING else []
        is_by_value = any(self._kind_of(x) in (Kind.INDEX, Kind.DATA) for x in indices)
        if is_by_value or any(x in self._routed for x in inputs):
            self._routed.update(x for x in results if x.ndim < 3 and (name in _PICKS or not is_by_value))
            return False
        if name not in _INDEXING or not args or not inputs or (x := inputs[0]) is not args[0]:
            return False
        dims = [dim for dim, size in enumerate(x.shape) if size == self.length]
        if not dims or not x.is_floating_point() or self._kind_of(x) != Kind.DATA:
            return False
        if name in _WRITES_ALONG:
            along = kwargs.get("dim", next((each for each in args[1:] if type(each) is int), 0))
            return dims == [along % x.ndim]

        def is_uneven(dim: int) -> bool:
            """Makes the same call on the positions' numbers, and counts those in each result."""
            places = torch.arange(self.length, device=x.device).view(-1, *[1] * (x.ndim - 1 - dim)).expand(x.shape)
            if name in _WRITES_AT:
                picked = places[args[1] if name == "setitem" else tuple(kwargs.get("indices") or args[1])]
            else:
                picked = func(places, *args[1:], **{key: each for key, each in kwargs.items() if key != "out"})
            return any(len(each.flatten().bincount(minlength=self.length).unique()) > 1 for each in _tensors([picked]))

        return all(map(is_uneven, dims))

    def _kind_of(self, x: Tensor) -> Kind:
        """A tensor that we have not seen being made has come through a collective, if it has positions."""
        return self._kinds.get(x, Kind.DATA if self.length in x.shape else Kind.OTHER)

    def _varies(self, x: Tensor) -> bool:
        rows = x.movedim(list(x.shape).index(self.length), 0)
        return bool((rows != rows[:1]).any())


def _tensors(values: Any) -> list[Tensor]:
    nested = (_tensors(each) if isinstance(each, (list, tuple)) else [each] for each in values)
    return [x for each in nested for x in each if isinstance(x, Tensor)]


def _is_our_call() -> bool:
    """Whether this package made the call that is being audited, as for a collective, or for a mask of its own heads."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith((__name__, "torch.")):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(__name__.partition(".")[0] + ".")

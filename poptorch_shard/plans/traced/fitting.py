"""Finds what else must change for a region's code to run on a replica's share, by trying it in rehearsals."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import combinations, islice, product, takewhile
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from torch import nn

from ...analysis.rehearsal import Rehearsal
from ...analysis.values import Copier
from ...collectives.cuts import Range
from ...nn.heads import Heads, ints_of, narrow_input, set_count
from ...nn.styles import Split, Style, lender_of
from ..paths import named_values, relative_to, under
from ..transformers.pretrained import is_pretrained
from .calls import ModelCall
from .comparison import Comparison, Cuts, Difference, Form, SplitValue, take_spans
from .layers import Layer
from .regions import Region, Section
from .stand_ins import staged, whole_layers

Share = Callable[[int], Range]  # which of so many units a replica has: the first, and how many
INPUT_WIDTH = ""  # in the place of an attribute's name
_LARGE_BLOCK = 64  # modules
_EFFORT = 5000  # tries of a block, times the modules in it


def last_unit(count: int) -> Range:
    """The smallest share, and one that does not start at the beginning."""
    return count - 1, 1


def all_but_one(count: int) -> Range:
    """The largest share."""
    return 0, count - 1


class Fit(NamedTuple):
    """What follows a replica's share of `count` units. The paths are counted from the region's block."""

    count: int  # type: ignore[assignment]
    attributes: tuple[tuple[str, str], ...] = ()  # each with its module's path
    tensors: tuple[tuple[str, Split], ...] = ()

    def styles(self, block: str, has_heads: bool) -> dict[str, Style]:
        """For the plan. Attention gets `Heads` even if nothing shrinks, for replicas that have no head."""
        by_module: dict[str, list[str]] = {"": []} if has_heads else {}
        for path, name in self.attributes:
            by_module.setdefault(path, []).append(name)
        styles: dict[str, Style] = {
            path: Heads(*filter(None, names), input_width=INPUT_WIDTH in names, count=self.count)
            for path, names in by_module.items()
        }
        styles.update(self.tensors)
        return {under(block, path): style for path, style in styles.items()}


def enclosing_block(model: nn.Module, region: Region) -> str:
    """The innermost module that runs all of the region's layers."""
    columns = zip(*(path.split(".")[:-1] for path in region.layers))
    parts = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns)]
    while parts and isinstance(model.get_submodule(".".join(parts)), (nn.ModuleList, nn.ModuleDict)):
        parts = parts[:-1]
    return ".".join(parts)


def _spans(sections: Sequence[Section], share: Share) -> Iterator[Range]:
    start = 0
    for count, unit in sections:
        first, held = share(count)
        yield start + first * unit, held * unit
        start += count * unit


def fitted_form(
    model: nn.Module, layers: Mapping[str, Layer], fits: Iterable[tuple[str, Region, Fit]], share: Share, root: str = ""
) -> Form:
    """That of a replica with this share of each region, for a rehearsal of the module at `root`."""
    form, changes = Form(), []
    for block, region, fit in fits:
        paths = relative_to(root, region.layers)
        for path, sections in region.layers.items():
            own = partial(take_spans, layers[path].dim, list(_spans(sections, share)))
            form.layers[paths[path]] = Cuts(own, is_row=True) if path in region.rows else Cuts(output=own)
        base = "" if block == root else relative_to(root, [block])[block]
        for name, split in fit.tensors:
            lender = lender_of(model.get_submodule(block), name, relative_to(block, region.rows).values())
            own = partial(take_spans, split.dim, list(_spans([Section(fit.count, split.unit)], share)))
            form.tensors[under(base, name)] = SplitValue(under(base, lender), own)
        width = layers[next(iter(region.columns))].inputs
        changes += [(model.get_submodule(under(block, path)), name, fit.count, width) for path, name in fit.attributes]

    def make_local() -> None:
        for module, name, count, width in sorted(changes, key=lambda change: change[1] == INPUT_WIDTH):
            if name == INPUT_WIDTH:
                narrow_input(module, width, width * share(count)[1] // count)
            else:
                set_count(module, name, ints_of(module)[name] * share(count)[1] // count)

    form.make_local = make_local
    return form


def calls_of(
    model: nn.Module, layers: Mapping[str, Layer], call: ModelCall, blocks: Iterable[str]
) -> dict[str, ModelCall]:
    """The first call of each of these modules, during `call` of the model."""
    rehearsal, found = Rehearsal(model, call.device), {}

    def note(path: str, _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if path not in found:
            found[path] = Copier(call.device)(ModelCall(args, kwargs, call.training), depth=8)

    with staged(rehearsal, call, whole_layers(layers)) as call:
        for path in blocks:
            model.get_submodule(path).register_forward_pre_hook(partial(note, path), with_kwargs=True)
        with rehearsal, suppress(Exception):  # a block that it has not reached by then stays whole
            call(model)
    return found


class Fitter:
    """Tries the changes to one region's block, the fewest first.

    Attributes:
        kind: equal for regions that one fit serves, such as the attention of each layer.
    """

    def __init__(self, model: nn.Module, layers: Mapping[str, Layer], region: Region) -> None:
        self.block = block = enclosing_block(model, region)
        self._model, self._layers, self._region, self._module = model, layers, region, model.get_submodule(block)
        self.has_heads = any(layers[path].dim == -1 and own[0].unit > 1 for path, own in region.rows.items())
        self._ints = {
            (path, name): value
            for path, module in self._module.named_modules()
            if under(block, path) not in layers
            for name, value in ints_of(module).items()
            if value > 1 and any(not value % count for count in region.counts)
            if "." not in name or not is_pretrained(module)  # whose config must stay the one that is saved
        }
        values, paths = named_values(self._module), relative_to(block, region.layers)
        self._tensors = {
            name: (tuple(values[name].shape), sorted(region.tensors[full]), full in region.written)
            for full, name in relative_to(block, sorted(region.tensors)).items()
        }
        shapes = [(paths[path], path in region.rows, sections) for path, sections in region.layers.items()]
        self.kind = (type(self._module), repr([shapes, list(self._ints), self._tensors]))

    def fit(self, calls: Sequence[ModelCall]) -> Fit | str:
        """What serves in all these calls of the block, or else the reason why nothing does."""
        if outside := self._region.written - relative_to(self.block, self._region.written).keys():
            return f"they are kept in {min(outside)}, outside their block"
        if not calls:
            return f"{self.block} holds their layers, but is never called"
        size = len(list(self._module.modules()))
        if size > _LARGE_BLOCK and not self.has_heads and len(self._region.counts) == 1:
            # Trying each of its many regions would take quadratic time. The rehearsal of the whole model decides.
            ways = [self._ways(name, self._region.counts[0]) for name in self._tensors]
            if all(ways):
                return Fit(self._region.counts[0], (), tuple(filter(None, (each[0] for each in ways))))
        self._inner = {path: self._layers[full] for full, path in relative_to(self.block, self._layers).items()}
        try:
            self._comparison(calls[0], Fit(self._region.counts[0]), last_unit)
        except Exception as error:
            return f"{self.block or 'the model'} does not run by itself ({error!r:.100})"
        first: Difference | None = None  # that ran, if any did
        for fit in islice(self._candidates(calls), max(8, _EFFORT // size)):
            found = (
                self._comparison(call, fit, share).difference() for share in (last_unit, all_but_one) for call in calls
            )
            if (difference := next(filter(None, found), None)) is None:
                return fit
            first = difference if first is None or (first.is_error and not difference.is_error) else first
        return f"no int attribute of {self.block or 'the model'} makes it run on a share of them ({first})"

    def _comparison(self, call: ModelCall, fit: Fit, share: Share) -> Comparison:
        form = fitted_form(self._model, self._layers, [(self.block, self._region, fit)], share, self.block)
        form.compares_output = False  # a block may return more than its caller uses, such as attention weights
        return Comparison(self._module, self._inner, call, form)

    def _candidates(self, calls: Sequence[ModelCall]) -> Iterator[Fit]:
        if not self._region.written:
            yield Fit(self._region.counts[0])
        read = self._read(calls, list(self._ints))
        first = self._layers[next(iter(self._region.columns))]
        home = relative_to(self.block, self._region.columns)[next(iter(self._region.columns))].rpartition(".")[0]
        for count in self._region.counts:
            names = [key for key in read if not self._ints[key] % count]
            names += [(home, INPUT_WIDTH)] * (first.dim == -1 and not first.inputs % count)
            for tensors in product(*(self._ways(name, count) for name in self._tensors)):
                for size in range(len(names) + 1):
                    for attributes in combinations(names, size):
                        yield Fit(count, attributes, tuple(filter(None, tensors)))

    def _ways(self, name: str, count: int) -> list[tuple[str, Split] | None]:
        """A tensor may be split along a dim that is as long as one along which the region's features lie."""
        shape, extents, is_written = self._tensors[name]
        dims = [dim for dim, size in enumerate(shape) if size in extents and not size % count]
        return [*((name, Split(dim, shape[dim] // count)) for dim in dims), *[None] * (not is_written)]

    def _read(self, calls: Sequence[ModelCall], keys: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Those of the attributes without which the block fails. Most are not read, so they are tried by halves."""

        def spoil() -> None:
            for path, name in keys:
                set_count(self._module.get_submodule(path), name, object())

        try:
            for call in calls if keys else ():
                Comparison(self._module, self._inner, call, Form(make_dense=spoil))
        except Exception:
            half = len(keys) // 2
            return self._read(calls, keys[:half]) + self._read(calls, keys[half:]) if half else keys
        return []

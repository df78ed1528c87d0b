"""Finds a plan by rehearsing the unchanged model. What it cannot prove stays whole, with the reason."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, Collection, Container, Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy
from torch import nn

from ...collectives.errors import ShardError, ShardValueError
from ...compat.torch import has_forward_hooks, other_hooks
from ...nn.dense import check_embedding
from ...nn.styles import Column, Row, Style, Vocab, sum_gradients
from ...parameters.record import holders
from ..paths import named_values, under
from ..splittable import check_parameters
from .calls import ModelCall
from .comparison import Comparison, Difference
from .fitting import Fit, Fitter, calls_of, fitted_form, last_unit
from .layers import Layer, layers_of
from .regions import Region, Section, Survey

Chosen = Dict[Region, Tuple[Fitter, Fit]]
_SMALL = "its weight is too small to be worth splitting by itself"


class Pair(NamedTuple):
    """Column layers and the row layers to which they pass shares."""

    block: str  # the innermost module that holds them all
    works_whole: bool  # whether the plan leaves all between them as it is


class Traced(NamedTuple):
    """By exact path: styles, why layers stay whole, and the pair that each other layer is in."""

    styles: dict[str, Style]
    reasons: dict[str, str]
    pairs: dict[str, Pair]
    unseen_modes: Collection[bool] = ()  # the values of `training` with which the model could not be rehearsed


class Limits(NamedTuple):
    """What a plan must leave alone, or cannot count on."""

    taken: Collection[str] = ()  # the paths that have a style already
    replicas: int = 2
    is_on_ipu: bool = False


def traced_plan(model: nn.Module, call: ModelCall, limits: Limits) -> Traced:
    """The plan for `model`, which is rehearsed in training mode and in eval mode."""
    reasons: dict[str, str] = {}
    layers = layers_of(model, reasons.__setitem__)
    survey, calls = _survey(model, layers, call)
    learned = {name for name, x in named_values(model).items() if isinstance(x, nn.Parameter)}
    regions = survey.regions(learned)
    for region in regions:
        region.reason = region.reason or next(_objections(survey, region, limits), None)
    chooser = _Chooser(
        model, layers, calls, [region for region in regions if not region.reason], limits, layers.keys() - survey.tokens
    )
    while _drop_for_draws(survey, chosen := chooser.choose()) or _drop_for_difference(model, layers, calls, chosen):
        pass
    styles: dict[str, Style] = {}
    pairs: dict[str, Pair] = {}
    for region, (fitter, fit) in chosen.items():
        styles.update({path: _layer_style(Column, sections) for path, sections in region.columns.items()})
        styles.update({path: _layer_style(Row, sections) for path, sections in region.rows.items()})
        between: dict[str, Style] = dict.fromkeys(sorted(learned & region.tensors.keys()), sum_gradients)
        between.update(fit.styles(fitter.block, fitter.has_heads))
        styles.update(between)
        pairs.update(dict.fromkeys(region.layers, Pair(fitter.block, not between)))
    large, small = _lone_layers(model, layers, survey, chosen, {*styles, *limits.taken})
    styles.update(large)
    reasons.update(dict.fromkeys(layers, "it did not run"))
    for region in sorted(
        regions, key=lambda each: (bool(each.columns and each.rows), -len(each.layers))
    ):  # most telling last
        reason = region.reason or "a layer of theirs is split for other features"
        reasons.update(dict.fromkeys(region.rows, f"its input features cannot be split, since {reason}"))
        reasons.update(dict.fromkeys(region.columns, f"its output features cannot be split, since {reason}"))
    reasons.update({path: f"{_SMALL}, and {reasons[path]}" if path in reasons else _SMALL for path in small})
    reasons = {path: why for path, why in reasons.items() if path not in styles and path not in limits.taken}
    return Traced(styles, reasons, pairs, {False, True} - {each.training for each in calls})


def _survey(model: nn.Module, layers: Mapping[str, Layer], call: ModelCall) -> tuple[Survey, list[ModelCall]]:
    """Over those calls that run. A model may need other inputs to train, and most have no cache."""
    survey, calls, errors = Survey(model, layers), [], []
    evaluation = call._replace(training=False)
    may_decode = "input_ids" in call.kwargs or "decoder_input_ids" in call.kwargs
    for choices in ([evaluation._replace(decodes=True)] * may_decode + [evaluation], [call._replace(training=True)]):
        for each in choices:
            try:
                survey.follow(each)
            except Exception as error:
                errors.append(error)
            else:
                calls.append(each)
                break
    if not calls:
        raise ShardValueError(
            f"{type(model).__name__} does not run on the example_inputs, with made-up values for its weights: "
            f"{errors[-1]!r:.300}. Pass the arguments of a real call, or a plan"
        ) from errors[-1]
    return survey, calls


def _objections(survey: Survey, region: Region, limits: Limits) -> Iterator[str]:
    if region.counts[0] < limits.replicas:
        yield f"they make only {region.counts[0]} unit(s), for {limits.replicas} replicas"
    for path in region.layers:
        if path in limits.taken:
            yield f"{path} is split in another way"
        if not path:
            yield "the model itself cannot be replaced"
        yield from _other_uses(survey, path)


def _other_uses(survey: Survey, path: str, allowed: Container[str] = ()) -> Iterator[str]:
    for name in (under(path, "weight"), under(path, "bias")):
        yield from (f"{name} is read by {op}" for op in survey.trace.readers.get(name, ()) if op not in allowed)


class _Chooser:
    """A layer can be split only one way. The regions that need few sums come first, and then the large ones."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, Layer],
        calls: Sequence[ModelCall],
        regions: list[Region],
        limits: Limits,
        idle: Iterable[str],
    ) -> None:
        self._model, self._limits = model, limits
        self._idle = {path.rpartition(".")[0]: path for path in sorted(idle)}  # by parent
        counts: Counter[object] = Counter(
            parameter for parameter, _ in {(p, module) for _, module, _, p in holders(model)}
        )
        for region in regions:
            for path in (path for path in region.layers if counts[layers[path].weight] > 1):
                region.reason = f"the weight of {path} is tied to another"
        regions = sorted(regions, key=lambda each: (len(each.rows), -sum(_size(layers[path]) for path in each.layers)))
        self._fitters = {region: Fitter(model, layers, region) for region in regions if not region.reason}
        self._firsts = {fitter.kind: fitter for fitter in reversed(self._fitters.values())}
        blocks = {fitter.block for fitter in self._firsts.values()}
        self._calls = [calls_of(model, layers, call._replace(decodes=False), blocks) for call in calls if blocks]
        self._fits: dict[object, Fit | str] = {}

    def choose(self) -> Chosen:
        """Among the regions against which nothing is known."""
        chosen, taken = {}, set(self._limits.taken)
        for region, fitter in self._fitters.items():
            if region.reason or not taken.isdisjoint(region.layers):
                continue
            if isinstance(fit := self._fit(self._firsts[fitter.kind]), str):
                region.reason = fit
            elif idle := self._idle.keys() & {under(fitter.block, path) for path, _ in fit.attributes}:
                region.reason = f"{self._idle[min(idle)]} did not run, and may need the attributes that would shrink"
            elif taken.isdisjoint(styles := fit.styles(fitter.block, fitter.has_heads)):
                chosen[region] = fitter, fit
                taken.update(region.layers, styles)
        return chosen

    def _fit(self, fitter: Fitter) -> Fit | str:
        if fitter.kind not in self._fits:
            fit = fitter.fit([own[fitter.block] for own in self._calls if fitter.block in own])
            if not isinstance(fit, str) and self._limits.is_on_ipu:
                parameters = dict(self._model.get_submodule(fitter.block).named_parameters())
                if any(name not in parameters for name, _ in fit.tensors):
                    fit = "a buffer would have to be split with them, which the IPU cannot do"
            self._fits[fitter.kind] = fit
        return self._fits[fitter.kind]


def _size(layer: Layer) -> int:
    return layer.inputs * layer.outputs * math.prod(layer.module.kernel_size if layer.dim < -1 else ())


def _streams(survey: Survey, chosen: Container[Region]) -> Iterator[tuple[Any, Region | None, Region | None]]:
    """For each layer and random draw: it, the chosen region of its output, and the one whose private stream is on."""
    private = None
    for number, step, is_draw in survey.trace.events:
        own = next((region for region in survey.regions_of(numpy.array(number)) if region in chosen), None)
        yield step if is_draw else step.path, own, private
        if not is_draw and (own or any(each in chosen for each in survey.regions_of(survey.ids(step.path, False)[:1]))):
            private = own


def _drop_for_draws(survey: Survey, chosen: Container[Region]) -> bool:
    """Each replica has its own random stream from a column layer to the next row layer. Returns whether any fails."""
    failed = False
    for step, own, private in _streams(survey, chosen):
        if not isinstance(step, str) and (own is None) != (private is None) and (region := own or private):
            which = "for them after a row layer" if own else "for a replicated tensor while they are split"
            region.reason, failed = f"{step} draws random numbers {which}", True
    return failed


def _drop_for_difference(
    model: nn.Module, layers: Mapping[str, Layer], calls: Sequence[ModelCall], chosen: Chosen
) -> bool:
    """Rehearse the whole model with all regions split. Returns whether one kind of region dropped out."""
    form = fitted_form(
        model, layers, [(fitter.block, region, fit) for region, (fitter, fit) in chosen.items()], last_unit
    )
    for call in calls if chosen else ():
        try:
            difference = Comparison(model, layers, call, form).difference()
        except Exception as error:
            difference = Difference(f"nothing can be compared, as the model raises {error!r:.100}")
        if difference is not None:
            kinds = {fitter.kind for region, (fitter, _) in chosen.items() if difference.layer in region.layers}
            for region, (fitter, _) in chosen.items():
                if fitter.kind in kinds or not kinds:
                    region.reason = f"on a share of them, {difference}"
            return True
    return False


def _layer_style(kind: Any, sections: Sequence[Section]) -> Any:
    if len(sections) == 1:
        return kind(unit=sections[0].unit)
    units = tuple(section.unit for section in sections)
    return kind(unit=units if len(set(units)) > 1 else units[0], sections=tuple(map(math.prod, sections)))


def _lone_layers(
    model: nn.Module, layers: Mapping[str, Layer], survey: Survey, chosen: Chosen, taken: Container[str]
) -> tuple[dict[str, Style], list[str]]:
    """Styles for the weights left that are over half as large as any in a region, and the smaller vocabularies.

    Their outputs are gathered, which costs a collective each way. So this is done only for vocabularies, and for layers
    that get fewer rows than those in regions, such as one for each sample.
    """
    paired = [path for region in chosen for path in region.layers]
    least = max((_size(layers[path]) / 2 for path in paired), default=math.inf)
    rows = max((survey.tokens[path] for path in paired), default=0)
    in_split_work = {path for path, _, private in _streams(survey, chosen) if private}
    last = [step.path for _, step, is_draw in survey.trace.events if not is_draw][-1:]
    tied: dict[nn.Parameter, dict[str, nn.Module]] = {}
    for path, module, _, parameter in holders(model):
        tied.setdefault(parameter, {})[path] = module

    def is_free(path: str, module: nn.Module) -> bool:
        is_used = path in taken or under(path, "weight") in taken or path in in_split_work
        is_plain = _is_table(module) or (path in layers and isinstance(module, nn.Linear))
        return is_plain and not is_used and not any(_other_uses(survey, path, ["embedding"]))

    found: dict[str, Style] = {}
    small: list[str] = []
    for weight, modules in tied.items() if paired else ():
        if weight.ndim == 2 and all(is_free(*each) for each in modules.items()):
            is_vocabulary = list(modules) == last or any(isinstance(each, nn.Embedding) for each in modules.values())
            if weight.numel() <= least:
                small += modules if is_vocabulary else ()
            elif is_vocabulary:
                found.update(dict.fromkeys(modules, Vocab()))
            elif len(modules) == 1 and 0 < survey.tokens.get(path := next(iter(modules)), 0) < rows:
                found[path] = Column(gather_output=True)
    return found, small


def _is_table(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding) or has_forward_hooks(module) or other_hooks(module):
        return False
    try:
        check_embedding(module, carrying_hooks=False)
        check_parameters(module)
    except ShardError:
        return False
    return True

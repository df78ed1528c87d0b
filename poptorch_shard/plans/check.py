"""Checks a plan at the model's first call in each mode, by comparing rehearsals of its dense and its sharded form."""

from __future__ import annotations

import inspect
import weakref
import zlib
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Container, Iterator, Mapping, NoReturn

import numpy
import torch
from torch import Tensor, nn

from ..analysis.rehearsal import Communicates
from ..collectives.compat import compilable, eager, is_compiling, starts_no_graph
from ..collectives.errors import ShardValueError
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.runtime import current
from ..compat.torch import HOOK_TABLES, count_hooks, hooks_of
from ..layout.mesh import Mesh, is_running
from ..layout.parameter_spec import holds_every_shard
from ..layout.placements import chunk_sizes
from ..nn import heads
from ..nn.layers import ParallelLayer, VocabParallelEmbedding
from ..nn.styles import Style, Vocab
from ..parameters.notes import note_of
from ..parameters.record import full_name, record_of
from .find import as_globs
from .first_calls import can_read
from .hooks import settle_hooks
from .paths import ancestors, relative_to
from .plain_torch import LAYERS
from .splittable import qualified_name
from .traced.comparison import Comparison, Cuts, Difference, Form, Hooked, SplitValue, Take, take, whole
from .traced.regions import Survey
from .traced.search import Limits, traced_plan
from .traced.stand_ins import Call, Layer, layers_of, sealed_parts, tensors_of
from .transformers.code import family_of
from .transformers.styles import Attention
from .wrappers import bare, core_of, places_of

Ints = Mapping[str, Mapping[str, int]]  # the int attributes of modules, by path and name
_COMPILED = "compiled"
_CHECKS, _ARGUMENTS = "plans to check", "arguments of a compiled call"


def _own_ints(model: nn.Module) -> Ints:
    """Those of the bare model."""
    modules = bare(model).named_modules()
    return {path: {name: value for name, value in vars(each).items() if type(value) is int} for path, each in modules}


def is_known_style(style: Style) -> bool:
    """Whether the style is one of ours, and no function of the user's."""
    kind = style if inspect.isfunction(style) else type(style)
    return kind.__module__.startswith(f"{__package__.partition('.')[0]}.")


def check_sequence_dims(model: nn.Module, styles: Mapping[str, Style]) -> None:
    """Raise if code that takes positions and masks from its input would get only a share of the sequence.

    A plan with functions of its own may have seen to that.
    """
    if not all(map(is_known_style, styles.values())):
        return
    modules = dict(model.named_modules())
    for path, layer in modules.items():
        if isinstance(layer, ParallelLayer) and layer.sequence_dim is not None:
            around = [modules[each] for each in ("", *ancestors(path))]
            in_stack = isinstance(layer, VocabParallelEmbedding) or any(isinstance(m, nn.ModuleList) for m in around)
            if isinstance(around[-1], LAYERS) or (in_stack and family_of(around[-1])):
                raise ShardValueError(
                    f"cannot shard {path}: the {qualified_name(type(around[-1]))} around it cannot take sequence_dim, "
                    "since its attention, positions or residual sums need the whole sequence; leave sequence_dim out"
                )


def can_check(model: nn.Module, line: Mesh) -> bool:
    """A model with layers that were sharded by hand has no dense form."""
    return line.size() > 1 and not record_of(model).specs


def check_before_tracing(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For the IPU, where a model's hooks run only inside PopTorch's trace: check its plan with one call's inputs."""
    for hook in list(hooks_of(core_of(model), "forward_pre").values()):
        if isinstance(hook, PlanCheck) and not hook._is_proven:
            hook.check(model, Call(args, kwargs))


class PlanCheck:
    """A hook before the calls of a sharded model. It is made while that is still dense.

    If the plan `is_proven`, it checks only users' hooks.
    """

    def __init__(
        self, model: nn.Module, line: Mesh, styles: Mapping[str, Style], is_proven: bool, was_found: bool
    ) -> None:
        self._was_found, self._is_on_ipu = was_found, holds_every_shard(line)
        self._line, self._dense = line, _own_ints(model)
        places = places_of(model).items()
        self._by_request = {name for name, paths in places if isinstance(styles.get(paths[0]), Vocab)}
        self._names = tuple(inspect.signature(type(core_of(model)).forward).parameters)[1:]
        self._number = zlib.crc32(repr([type(model), list(styles), self._dense]).encode())  # equal on all replicas
        self._is_proven, self._has_functions = is_proven, not all(map(is_known_style, styles.values()))
        self._passed: set[object] = set()
        self._hooked: tuple[int, Hooked] = (-1, ())  # with the count of all hooks at that time
        self.plans_hooks = range(0)  # the keys of those that the plan has added

    def attach(self, model: nn.Module) -> None:
        """From now on, check it."""
        if not self._is_on_ipu:
            current().state.setdefault(_CHECKS, weakref.WeakKeyDictionary())[model] = self
        model.register_forward_pre_hook(starts_no_graph(self), with_kwargs=True)

    @compilable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_on_ipu:
            return
        args, kwargs = heads.whole_input(model, args, kwargs)
        if not is_compiling():
            values = (*enumerate(args), *kwargs.items())
            given = [(name, getattr(x, "requires_grad", x)) for name, x in values if isinstance(x, (Tensor, bool))]
            self._check_once(model, Call(args, kwargs), (model.training, torch.is_grad_enabled(), *given))
            return
        # A graph can hand over only tensors, and one at a time.
        places = [*enumerate(args), *[(place, kwargs.get(name)) for place, name in enumerate(self._names)]]
        tensors = [(place, x) for place, x in places if isinstance(x, Tensor)][: 1 if self._is_proven else None]
        for count, (place, x) in enumerate(tensors, 1):
            resolve(self._line).on_host(_note_argument, x, self._number, place, int(count == len(tensors)))

    @eager
    def _check_once(self, model: nn.Module, call: Call, mode: tuple[object, ...]) -> None:
        if self._hooked[0] != count_hooks():
            self._hooked = count_hooks(), settle_hooks(model, _COMPILED in mode, self.plans_hooks)
        hooked = self._hooked[1]
        is_new = mode not in self._passed and not self._is_proven
        if not is_new and (not hooked or hooked in self._passed):
            return
        if not is_running(self._line) or not can_read(tensors_of((call.args, call.kwargs))):
            return
        if is_new:
            self.check(model, call)
            self._passed.add(mode)
        if hooked and hooked not in self._passed:  # perhaps on this replica alone
            self._check_hooks(model, call, hooked)
            self._passed.add(hooked)

    def check(self, model: nn.Module, call: Call) -> None:
        """Raise on all replicas if any finds that the plan changes the result of this call."""
        problem = self._problem(bare(model), call)
        problems = resolve(self._line).exchange(problem) if is_running(self._line) else [problem]
        if problem := next(filter(None, problems), None):
            raise ShardValueError(problem)

    def _check_hooks(self, model: nn.Module, call: Call, hooked: Hooked) -> None:
        core = bare(model)
        layers = layers_of(core)
        form = _form_of(core, layers, heads.own_position(self._line), self._by_request)
        form.hooked, form.compares_output = hooked, False
        found = _difference(core, layers, call, form)
        if found is not None and found.hooked is not None:
            raise ShardValueError(
                f"the hook on {found.hooked} would see only this replica's share: {found}. Forward hooks on column "
                "and row layers get all features, so use one of those. To work on the share, register the hook from a "
                "function in the plan"
            )

    def _problem(self, model: nn.Module, call: Call) -> str | None:
        layers, position = layers_of(model), heads.own_position(self._line)
        if self._is_on_ipu:  # the last without padding, since the first would not show a wrong offset
            columns = [each.module for each in layers.values() if getattr(each.module, "output_is_split", False)]
            position = min((s.count(s[0]) - 1 for column in columns for s in column.shares.sections), default=0)
        form = _form_of(model, layers, position, self._by_request)
        found = _difference(model, layers, call, form)
        if found is None:
            return None
        if _own_ints(model) != self._dense and _difference(model, layers, call, form, self._dense) is None:
            return None  # the user has shrunk further attributes, after the plan
        # The plan's own hooks may put it right. They run on made-up values only if it would else be refused.
        hooked = _form_of(model, layers, position, self._by_request, self.plans_hooks)
        if self._has_functions and _difference(model, layers, call, hooked) is None:
            return None
        problem = f"the plan changes what {type(model).__name__} computes: on position {position} of its axis, {found}"
        if self._was_found:
            return f"{problem}. The plan was found without this call; pass example_inputs that take the same branches"
        with suppress(Exception), _as_dense(model, {}):  # the advice is a bonus
            problem += _first_crossing(model, layers, call) if form.compares_output else ""
            problem += _advice(model, layers, call, found.layer)
        return problem


def _note_argument(_: ActiveGroup, x: Tensor, number: int, place: int, is_last: int) -> None:
    state = current().state
    given = state.setdefault(_ARGUMENTS, {})
    given[place] = x
    for model, check in list(state.get(_CHECKS, {}).items()) if is_last and state.pop(_ARGUMENTS) else ():
        if check._number == number:
            count = next(place for place in range(len(given) + 1) if place not in given)
            named = {name: given[place] for place, name in enumerate(check._names) if place in given and place > count}
            call = Call(tuple(given[place] for place in range(count)), named)
            check._check_once(model, call, (model.training, _COMPILED))


@contextmanager
def _as_dense(model: nn.Module, ints: Ints) -> Iterator[None]:
    """In this block the modules have the attributes from before the plan, or else those ints, and no hooks."""
    with ExitStack() as stack:
        for path, module in model.named_modules():
            stack.callback(object.__setattr__, module, "__dict__", own := vars(module))
            no_hooks = {table: type(own[table])() for table in HOOK_TABLES}
            object.__setattr__(
                module, "__dict__", {**own, **no_hooks, **note_of(module).dense_attributes, **ints.get(path, {})}
            )
        yield


def _difference(
    model: nn.Module, layers: Mapping[str, Layer], call: Call, form: Form, dense: Ints | None = None
) -> Difference | None:
    def rehearse() -> Comparison | None:
        with suppress(Exception), _as_dense(model, dense or {}):  # as for inputs that hold this replica's cache
            return Comparison(model, layers, call, form)
        return None

    if (first := rehearse()) is None or (found := first.difference()) is None or not found.is_certain:
        return None
    return found if (second := rehearse()) is not None and first.repeats(second) else None


def _form_of(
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
        else:
            for name, spec in note_of(module).specs.items():
                own = partial(take, spec.split.dim, spec.split.spans(position))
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


def _cuts_of(module: Any, layer: Layer | None, position: int, stays_whole: bool) -> Cuts:
    def own_positions(x: Tensor) -> Tensor:
        sizes = chunk_sizes(x.shape[module.sequence_dim], module.mesh.size())
        return x.narrow(module.sequence_dim, sum(sizes[:position]), sizes[position])

    sequence: Take = whole if module.sequence_dim is None else own_positions
    if layer is None:
        return Cuts(output=sequence)
    features = partial(take, layer.dim, module.shares.spans(position))
    if hasattr(module, "input_is_sharded"):
        return Cuts(features if module.input_is_sharded else whole, sequence, module.input_is_sharded)
    return Cuts(sequence, whole if module.gather_output or stays_whole else features)


def _first_crossing(model: nn.Module, layers: Mapping[str, Layer], call: Call) -> str:
    """A sentence on the first operator that joins features which the plan has put on different replicas."""
    survey, steps = Survey(model, layers), []
    owners = numpy.full(survey.count, -1)
    for path, (module, *_) in layers.items():
        is_row = getattr(module, "input_is_sharded", False)
        for position in range(module.mesh.size()) if is_row or not getattr(module, "gather_output", True) else ():
            for start, length in module.shares.spans(position):
                owners[survey.ids(path, not is_row)[start : start + length]] = position

    def on_join(first: Any, second: Any) -> None:
        if (owners[first] != owners[second]).any():
            steps.append(survey.trace.step)

    survey.trace.labels.on_join = on_join
    survey.follow(call)
    return f". {steps[0]!s} joins features that the plan does not keep on one replica" if steps else ""


def _advice(model: nn.Module, layers: Mapping[str, Layer], call: Call, path: str) -> str:
    """The styles that a rehearsal finds for the layer at `path` and for those beside it."""
    styles, reasons = traced_plan(model, call, Limits())
    if not path:
        return f". Use this instead, from ps.find_plan: {as_globs(model, styles)}" if styles else ""
    if path not in styles:
        lone = "Column(gather_output=True) or Row(input_is_sharded=False)"
        return f". No plan pairs {path} with another layer: {reasons[path]}. Leave it out, or give it {lone}"
    block = next((each for each in reversed(ancestors(path)) if len(relative_to(each, layers)) > 1), "")
    own = {name: style for name, style in styles.items() if name == block or relative_to(block, [name])}
    return f". For {block or 'the model'}, use this instead, from ps.find_plan: {as_globs(model, own)}"

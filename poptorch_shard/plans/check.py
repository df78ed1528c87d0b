"""The third stage of `parallelize`: compares rehearsals of the sharded model and of the dense one.

That needs inputs, so most of it waits for the model's first call in each mode, and with each set of arguments.
"""

from __future__ import annotations

import inspect
import weakref
import zlib
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..collectives.compat import compilable, eager, is_compiling, starts_no_graph
from ..collectives.errors import ShardValueError
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.runtime import current
from ..compat.torch import count_hooks, hooks_of
from ..layout.mesh import is_running
from ..layout.parameter_spec import holds_every_shard
from ..nn import heads
from ..nn.layers import ParallelLayer, VocabParallelEmbedding
from ..nn.styles import Vocab
from .advice import better_styles, first_crossing
from .coverage import warn_if_mostly_whole
from .cut import Changes
from .find import Found
from .first_calls import can_read
from .hooks import settle_hooks
from .paths import ancestors
from .plain_torch import LAYERS
from .splittable import qualified_name
from .traced.calls import ModelCall, activations_in
from .traced.comparison import Comparison, Hooked
from .traced.layers import layers_of
from .traced.sharded import Ints, as_dense, difference_from_dense, int_attributes, sharded_form
from .transformers.code import family_of
from .wrappers import bare, core_of, places_of

_COMPILED = "compiled"
_CHECKS, _ARGUMENTS = "plans to check", "arguments of a compiled call"


def check_model(model: nn.Module, found: Found, changes: Changes) -> PlanCheck | None:
    """Check what can be checked now. Returns the hook that checks the model's calls, if it has a dense form."""
    if found.line.size() == 1:
        return None
    hook = None if changes.dense_ints is None else PlanCheck(model, found, changes.dense_ints, changes.plans_hooks)
    if found.source != "user":
        warn_if_mostly_whole(bare(model))
        return hook
    if not found.has_functions:  # which may have seen to it
        _check_sequence_dims(model)
    if hook is not None and found.example_inputs is not None:
        for training in (False, True):
            hook.check(model, ModelCall.of(found.example_inputs)._replace(training=training))
    return hook


def _check_sequence_dims(model: nn.Module) -> None:
    """Raise if code that takes positions and masks from its input would get only a share of the sequence."""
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


def checks_of(module: nn.Module) -> list[PlanCheck]:
    """The hooks on this very module whose plans need checking."""
    hooks = hooks_of(module, "forward_pre").values()
    return [hook for hook in hooks if isinstance(hook, PlanCheck) and not hook._is_proven]


def check_before_tracing(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For the IPU, where a model's hooks run only inside PopTorch's trace: check its plan with one call's inputs."""
    for hook in checks_of(core_of(model)):
        hook.check(model, ModelCall(args, kwargs))


class PlanCheck:
    """A hook before the calls of a sharded model, which checks its plan and its user's hooks.

    A plan from the tables needs no check, since `make test-families` has compared those with the dense models.
    """

    def __init__(self, model: nn.Module, found: Found, dense_ints: Ints, plans_hooks: range) -> None:
        styles, self._line, self._dense, self._plans_hooks = found.styles, found.line, dense_ints, plans_hooks
        self._was_found, self._is_on_ipu = found.source != "user", holds_every_shard(found.line)
        places = places_of(model).items()
        # These give split logits since the plan asks for that, which is no difference from the dense model.
        self._by_request = {name for name, paths in places if isinstance(styles.get(paths[0]), Vocab)}
        # A compiled graph passes only ints and tensors, so it calls arguments by place, and this hook by a number.
        self._names = tuple(inspect.signature(type(core_of(model)).forward).parameters)[1:]
        self._number = zlib.crc32(repr([type(model), list(styles), self._dense]).encode())  # equal on all replicas
        self._is_proven, self._has_functions = found.source == "tables", found.has_functions
        self._unseen_modes = set(found.unseen_modes)
        self._passed: set[object] = set()  # kinds of calls, and sets of hooks
        self._hooked: tuple[int, Hooked] = (-1, ())  # with the count of all hooks at that time

    def attach(self, model: nn.Module) -> None:
        """From now on, check it."""
        if not self._is_on_ipu:
            current().state.setdefault(_CHECKS, weakref.WeakKeyDictionary())[model] = self
        model.register_forward_pre_hook(starts_no_graph(self), with_kwargs=True)

    @compilable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_on_ipu:
            return
        if not is_compiling():
            given = [(name, _kind_of(x)) for name, x in (*enumerate(args), *kwargs.items()) if x is not None]
            self._check_once(model, ModelCall(args, kwargs), (model.training, torch.is_grad_enabled(), *given))
            return
        # A graph can hand over only tensors, and one at a time.
        places = [*enumerate(args), *[(place, kwargs.get(name)) for place, name in enumerate(self._names)]]
        tensors = [(place, x) for place, x in places if isinstance(x, Tensor)][: 1 if self._is_proven else None]
        for count, (place, x) in enumerate(tensors, 1):
            resolve(self._line).on_host(_note_argument, x, self._number, place, int(count == len(tensors)))

    @eager
    def _check_once(self, model: nn.Module, call: ModelCall, mode: tuple[object, ...]) -> None:
        if self._hooked[0] != count_hooks():
            self._hooked = count_hooks(), settle_hooks(model, _COMPILED in mode, self._plans_hooks)
        hooked = self._hooked[1]
        is_new = mode not in self._passed and not self._is_proven
        if not is_new and (not hooked or hooked in self._passed):
            return
        if not is_running(self._line) or not can_read(activations_in((call.args, call.kwargs))):
            return
        if is_new:
            self.check(model, call)
            self._passed.add(mode)
        if hooked and hooked not in self._passed:  # perhaps on this replica alone
            self._check_hooks(model, call, hooked)
            self._passed.add(hooked)

    def check(self, model: nn.Module, call: ModelCall) -> None:
        """Raise on all replicas if any finds that the plan changes the result of this call."""
        problem = self._problem(bare(model), call)
        problems = resolve(self._line).exchange(problem) if is_running(self._line) else [problem]
        if problem := next(filter(None, problems), None):
            raise ShardValueError(problem)
        self._unseen_modes.discard(model.training)

    def _check_hooks(self, model: nn.Module, call: ModelCall, hooked: Hooked) -> None:
        core = bare(model)
        layers = layers_of(core)
        form = sharded_form(core, layers, heads.own_position(self._line), self._by_request)
        form.hooked, form.compares_output = hooked, False
        found = difference_from_dense(core, layers, call, form)
        if found is not None and found.hooked is not None:
            raise ShardValueError(
                f"the hook on {found.hooked} would see only this replica's share: {found}. Forward hooks on column "
                "and row layers get all features, so use one of those. To work on the share, register the hook from a "
                "function in the plan"
            )

    def _problem(self, model: nn.Module, call: ModelCall) -> str | None:
        layers, position = layers_of(model), heads.own_position(self._line)
        if self._is_on_ipu:  # the last without padding, since the first would not show a wrong offset
            columns = [each.module for each in layers.values() if getattr(each.module, "output_is_split", False)]
            position = min((s.count(s[0]) - 1 for column in columns for s in column.shares.sections), default=0)
        form = sharded_form(model, layers, position, self._by_request)
        if model.training in self._unseen_modes:
            try:
                with as_dense(model, {}):
                    Comparison(model, layers, call, form)
            except Exception as error:
                return (
                    f"the plan that was found cannot be checked in {'training' if model.training else 'eval'} mode, "
                    f"where {type(model).__name__} raises {error!r:.200} on made-up weights. If the call is right, "
                    "pass the plan from ps.find_plan as your own, and test it with ps.testing.assert_matches_dense"
                )
        found = difference_from_dense(model, layers, call, form)
        if found is None:
            return None
        if (
            int_attributes(model) != self._dense
            and difference_from_dense(model, layers, call, form, self._dense) is None
        ):
            return None  # the user has shrunk further attributes, after the plan
        # The plan's own hooks may put it right. They run on made-up values only if it would else be refused.
        hooked = sharded_form(model, layers, position, self._by_request, self._plans_hooks)
        if self._has_functions and difference_from_dense(model, layers, call, hooked) is None:
            return None
        problem = f"the plan changes what {type(model).__name__} computes: on position {position} of its axis, {found}"
        if self._was_found:
            return f"{problem}. The plan was found without this call; pass example_inputs that take the same branches"
        with suppress(Exception), as_dense(model, {}):  # the advice is a bonus
            problem += first_crossing(model, layers, call) if form.compares_output else ""
            problem += better_styles(model, layers, call, found.layer)
        return problem


def _kind_of(argument: object) -> object:
    """What about it may take the model down another branch. Not a number's value, which changes with each token."""
    if isinstance(argument, Tensor):
        return argument.requires_grad
    return argument if isinstance(argument, bool) else type(argument).__name__


def _note_argument(_: ActiveGroup, x: Tensor, number: int, place: int, is_last: int) -> None:
    """Collect the arguments of a compiled call as its graph runs, and check the call at the last one."""
    state = current().state
    given = state.setdefault(_ARGUMENTS, {})
    given[place] = x
    if not is_last:
        return
    del state[_ARGUMENTS]
    for model, check in list(state.get(_CHECKS, {}).items()):
        if check._number == number:
            count = next(place for place in range(len(given) + 1) if place not in given)
            named = {name: given[place] for place, name in enumerate(check._names) if place in given and place > count}
            call = ModelCall(tuple(given[place] for place in range(count)), named)
            check._check_once(model, call, (model.training, _COMPILED))

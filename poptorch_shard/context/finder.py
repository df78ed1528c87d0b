"""Finds a model's stages, and which of their arguments have positions, in one rehearsal whose positions have ids."""

from __future__ import annotations

import gc
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..analysis.rehearsal import Rehearsal
from ..analysis.values import made_up
from ..compat.torch import without_dispatch_modes
from ..compat.transformers import as_loss_function, has_own_loss
from ..parameters.edits import disguised
from ..plans.transformers.families import CAUSAL_LOSS_TYPES
from ..plans.transformers.pretrained import is_pretrained
from ..trees import leaves, map_tensors
from .attention import problem_with_call
from .positions import LEAKS, Positions
from .stages import Layout, Stage, by_key, main_key, refusal, with_collected, with_main, wrap


class StageFinder:
    """Watches the rehearsal of `owner`, whose layers get `length` positions and hold the `attention` modules.

    Attributes:
        outputs: of each stage, and of the model around the layers.
    """

    def __init__(self, owner: Any, attention: list[nn.Module], length: int, rehearsal: Rehearsal) -> None:
        self._owner, self._name, self._attention = owner, type(owner).__name__, attention
        self._paths = {module: path for path, module in owner.named_modules()}
        self._path_of_layers = _path_of_layers(owner, [self._paths[module] for module in attention])
        self.layers, self._head = set(owner.get_submodule(self._path_of_layers)), owner.get_output_embeddings()
        self._positions = Positions(rehearsal, length)
        self._calls: list[nn.Module] = []  # of the modules that may be stages
        self._stages: list[Stage] = []
        self._logits_of: str | None = None  # the stage whose output the loss has got
        self.outputs: dict[nn.Module, Any] = {}

    def run(self, call: Callable[..., Any]) -> Layout:
        """`call(check_attention, has_labels)` runs the model."""
        owner, positions = self._owner, self._positions
        beside = owner.get_submodule(self._path_of_layers.rpartition(".")[0]).children()
        norms = [module for module in beside if not any(module.children())]
        holders = [m for m in self._paths if is_pretrained(m) and self.layers.issubset(m.modules())]
        is_causal = getattr(owner, "loss_type", None) in CAUSAL_LOSS_TYPES and not has_own_loss(owner)
        has_labels = self._head is not None and is_causal and len(holders) > 1 and owner.can_generate()
        with ExitStack() as stack:
            for module in self._paths:
                if module in holders:
                    wrap(stack, module, partial(self._holder, module))
                elif module in self.layers or module in norms or module is self._head:
                    wrap(stack, module, partial(self._candidate, module))
                else:  # it may have a hook
                    module.register_forward_pre_hook(lambda _, args: positions.note_read(args))
            stack.enter_context(disguised(owner, type(owner), as_loss_function(self._loss) if has_labels else {}))
            for leaker in positions.makers_in(call(self._check_attention, has_labels)):
                positions.problems.setdefault(leaker, LEAKS)
            if any(positions.survivors()):
                gc.collect()
            keeping, stored = positions.survivors()
        return self._layout(holders, keeping, stored | positions.read)

    def _layout(self, holders: list[Any], keeping: set[str], read: set[Any]) -> Layout:
        """A hidden state stays split from one stage to the next, unless anything else reads it."""
        problems, called = self._positions.problems, self._calls
        for stage in self._stages:
            if called.count(stage.module) > 1:
                problems.setdefault(stage.path, f"runs {called.count(stage.module)} times in one call")
            if stage.path in problems and stage.module in self.layers:
                raise refusal(f"in {self._name}, {stage.path} {problems[stage.path]}")
        order = [s._replace(shares=s.path in self._positions.sharing, keeps=s.path in keeping) for s in self._stages]
        head = next((s for s in order if s.module is self._head and s.path not in problems), None)
        order = [stage for stage in order if stage.module is not self._head]
        has_run_all = self.layers.issubset(called)  # one that tokens alone do not reach will get all positions
        stays = [has_run_all and not b.takes_whole and a.path not in read for a, b in zip(order, order[1:])]
        stages = [
            stage._replace(takes_whole=not before, gives_whole=not after)
            for stage, before, after in zip(order, [False, *stays], [*stays, False])
        ]
        can_split_loss = head is not None and head.path == self._logits_of and head.path not in read
        return Layout(holders, stages, self._attention, head, can_split_loss).changed((), problems)

    def _holder(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What a model collects from its layers will be gathered, so that any code may read it."""
        output = forward(*args, **kwargs)
        with without_dispatch_modes():
            output = with_collected(output, lambda x, _: x.clone())
            self.outputs[module] = map_tensors(lambda x, _: x.clone(), output)
        return output

    def _loss(self, logits: Tensor, labels: Tensor, *_: object, **__: object) -> Tensor:
        self._logits_of = self._positions.source_of(logits)
        return torch.zeros((), device=labels.device)

    def _candidate(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A layer must be a stage. A norm is one if it follows a stage, and the output layer if it gets positions."""
        positions, path, hidden = self._positions, self._paths[module], by_key(args, kwargs).get(main_key(args))
        self._calls.append(module)
        follows = bool(self._stages) and positions.source_of(hidden) == self._stages[-1].path
        if module not in self.layers:
            is_fed = follows or (module is self._head and positions.is_hidden_state(hidden))
            if not is_fed or len(args) != 1 or kwargs or positions.stage is not None:
                return forward(*args, **kwargs)
        if not positions.is_hidden_state(hidden):
            raise refusal(
                f"in {self._name}, {path} does not take a hidden state of shape (batch, positions, ...) first"
            )

        def given(x: Tensor, dim: int, is_hidden: bool) -> Tensor:
            return positions.given(hidden_state_for(path, x, positions.length) if is_hidden else x, dim)

        def returned(x: Tensor) -> Tensor:
            if not positions.is_hidden_state(x):
                positions.object_to("does not return a hidden state of shape (batch, positions, ...) first")
                return x
            with without_dispatch_modes():
                self.outputs[module] = x.clone()
            return positions.returned(x, may_change=module is self._head)

        self._stages.append(stage := self._new_stage(module, args, kwargs, follows))
        positions.stage = path
        output = with_main(stage.call(forward, args, kwargs, given), returned)
        positions.stage = None
        positions.sharing.update(positions.makers_in(output))
        return output

    def _new_stage(self, module: nn.Module, args: Any, kwargs: Any, follows: bool) -> Stage:
        """Its arguments are cut along their positions, but for masks and for what another stage has made."""
        positions = self._positions
        stage = Stage(self._paths[module], module, {main_key(args): {"": 1}}, set(), takes_whole=not follows)
        for key, value in by_key(args, kwargs).items():
            if not follows or key != main_key(args):
                positions.note_read(value)
            for place, x in ((place, x) for place, x in leaves(value).items() if isinstance(x, Tensor)):
                stage.known.add(key)
                dims = [dim for dim, size in enumerate(x.shape) if size == positions.length]
                is_mask = len(dims) > 1 or dims == [3] == [x.ndim - 1]
                if dims and not is_mask and not positions.makers_in(x):
                    stage.cuts.setdefault(key, {}).setdefault(place, dims[0])
        return stage

    def _check_attention(self, module: nn.Module, *args: Any, **options: Any) -> None:
        positions = self._positions
        if positions.stage is None:
            raise refusal(f"{self._name} calls {self._paths[module]} from outside its layer")
        if problem := problem_with_call(positions.length, positions.length, *args, **options):
            positions.object_to(problem)
        if positions.makers_in((args[3:], options)):
            positions.object_to("computes its own mask or bias for its attention")


def hidden_state_for(path: str, given: Tensor, length: int) -> Tensor:
    """In the place of the `given` one. Each stage starts from values of its own, which differ between the positions."""
    with without_dispatch_modes():
        return made_up(path, (1, length, *given.shape[2:]), given.dtype, given.device)


def _path_of_layers(owner: nn.Module, attention: list[str]) -> str:
    """Of the one list that holds the modules at all the paths `attention`."""
    name, lists = type(owner).__name__, [path for path, m in owner.named_modules() if isinstance(m, nn.ModuleList)]
    found = {next((path for path in lists if each.startswith(f"{path}.")), "") for each in attention}
    if not found:
        raise refusal(f"{name} mixes positions by code of its own, not by transformers' attention interface")
    if len(found) > 1 or not all(found):
        places = " and ".join(path or "a module outside any" for path in sorted(found, reverse=True))
        raise refusal(f"the attention of {name} does not lie in one list of layers, but in {places}")
    return found.pop()

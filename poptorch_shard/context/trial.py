"""Finds out how a transformers model can run on a split sequence, by rehearsing it on a few made-up tokens.

1. The first rehearsal shows which modules call an attention function, and so which list holds the layers.
2. The second follows ids on the positions, with work on each position alone in the place of attention.
3. The third runs each stage on a part of the positions, as a replica will, and must give that part of the second's
   values. Ids cannot show what depends on a position's place or on the length, nor what a kernel does unseen by torch.
"""

from __future__ import annotations

import gc
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from ..analysis.large_weights import LargeWeights
from ..analysis.rehearsal import Rehearsal
from ..analysis.values import made_up
from ..collectives.errors import ShardError
from ..compat.torch import without_modes
from ..compat.transformers import as_loss_function, has_own_loss, implementation_of
from ..parameters.edits import disguised
from ..parameters.record import device_of
from ..plans.dense_trial import dense_trial
from ..plans.transformers.families import CAUSAL_LOSS_TYPES
from ..plans.transformers.pretrained import is_pretrained
from ..trees import leaves, map_tensors, tensors_in
from . import redirect
from .attention import check_implementation, problem_with_call, refusal
from .positions import LEAKS, Positions
from .stages import Layout, Stage, by_key, main_key, with_collected, with_main, wrap
from .stand_ins import attend

_LENGTHS = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47)


class _Differs(Exception):
    """A stage gives another result on a part of the positions."""


class Trial:
    """The rehearsals of one transformers model, in the mode that it is in. They send nothing and run no user's hook."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._name, self._device = owner, type(owner).__name__, device_of(owner)
        self._paths = {module: path for path, module in owner.named_modules()}
        self._configured = [m for m in self._paths if implementation_of(vars(m).get("config"))]
        numbers = {n for m in self._configured for n in vars(m.config).values() if type(n) is int and n}
        self._tokens = next((n for n in _LENGTHS if all(number % n for number in numbers)), _LENGTHS[-1])
        self._length = 0  # of the layers' input, to which the model may have added a prompt
        self._callers: dict[nn.Module, None] = {}
        self._calls: list[nn.Module] = []  # of the modules that may be stages
        self._order: list[Stage] = []
        self._values: dict[nn.Module, Tensor] = {}  # their outputs on all positions
        self._decoded: Any = None  # that of the model around the layers
        self._path = ""  # of the stage that runs on a part
        self._logits_of: str | None = None  # the stage whose output the loss has got

    def run(self) -> Layout:
        """The model's layout, or a refusal."""
        check_implementation(self._owner, self._owner.config.get_text_config())
        with self._rehearsing(self._note_caller) as (_, _, call):
            call()
        found = self._follow_ids()
        # The model may take the length from a hidden state, and a norm or the output layer need not be a stage.
        others = [stage.path for stage in found.with_head if stage.module not in self._layers]
        for layout in (found, found.changed([stage.path for stage in found.stages], others)):
            try:
                self._compare(layout)
                return layout
            except _Differs as error:
                problem = f"in {self._name}, {self._path} {error}"
        raise refusal(problem)

    @contextmanager
    def _rehearsing(self, check: Callable[..., None]) -> Iterator[tuple[Rehearsal, ExitStack, Callable[..., Any]]]:
        """Gives a stack for patches, and a function that calls the model. `check` sees each call of attention."""
        tokens = torch.ones(1, self._tokens, dtype=torch.long)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        inputs["attention_mask"][0, -1] = 0  # so that the model makes its masks

        def call(has_labels: bool = False) -> Any:
            try:
                with rehearsal, LargeWeights(self._device), torch.autocast(self._device.type, enabled=False):
                    return self._owner(**own, **({"labels": own["input_ids"]} if has_labels else {}))
            except (ShardError, _Differs, MemoryError, torch.cuda.OutOfMemoryError):
                raise
            except Exception as error:
                if self._path:
                    raise _Differs(f"fails on a part of the positions: {error!r:.200}") from error
                raise refusal(f"{self._name} failed in a trial on {self._tokens} input_ids: {error!r:.200}") from error

        with dense_trial(self._owner, inputs, self._device) as (rehearsal, own), ExitStack() as stack:
            for x in (*self._owner.parameters(), *self._owner.buffers()):  # copies, whose rounding would hide much
                x.data = x.data.float() if x.dtype in (torch.float16, torch.bfloat16) else x.data
            functions = {m: partial(attend, check, m) for m in self._configured if not is_pretrained(m)}
            stack.enter_context(redirect.redirected(functions))
            yield rehearsal, stack, call

    def _note_caller(self, module: nn.Module, query: Tensor, *_: object, **__: object) -> None:
        self._callers[module], self._length = None, max(self._length, self._tokens, query.shape[2])

    def _path_of_layers(self) -> str:
        lists = [path for module, path in self._paths.items() if isinstance(module, nn.ModuleList)]
        found = {next((path for path in lists if self._paths[m].startswith(f"{path}.")), "") for m in self._callers}
        if not found:
            raise refusal(f"{self._name} mixes positions by code of its own, not by transformers' attention interface")
        if len(found) > 1 or not all(found):
            places = " and ".join(path or "a module outside any" for path in sorted(found, reverse=True))
            raise refusal(f"the attention of {self._name} does not lie in one list of layers, but in {places}")
        return found.pop()

    def _follow_ids(self) -> Layout:
        owner, path = self._owner, self._path_of_layers()
        layers = self._layers = list(dict.fromkeys(owner.get_submodule(path)))
        self._head = owner.get_output_embeddings()
        norms = [m for m in owner.get_submodule(path.rpartition(".")[0]).children() if not any(m.children())]
        holders = [m for m in self._paths if is_pretrained(m) and layers[0] in set(m.modules())]
        is_causal = getattr(owner, "loss_type", None) in CAUSAL_LOSS_TYPES and not has_own_loss(owner)
        has_labels = self._head is not None and is_causal and len(holders) > 1 and owner.can_generate()

        with self._rehearsing(self._check_attention) as (rehearsal, stack, call):
            positions = self._positions = Positions(rehearsal, self._length)
            for module in self._paths:
                if module in holders:
                    wrap(stack, module, partial(self._holder, module is holders[-1]))
                elif module in layers or module in norms or module is self._head:
                    wrap(stack, module, partial(self._with_ids, module))
                else:  # it may have a hook
                    module.register_forward_pre_hook(lambda _, args: self._note_read(args))
            stack.enter_context(disguised(owner, type(owner), as_loss_function(self._loss) if has_labels else {}))
            for leaker in set(filter(None, map(positions.maker_of, tensors_in(call(has_labels))))):
                positions.problems.setdefault(leaker, LEAKS)
            if any(positions.survivors()):
                gc.collect()
            keeping, stored = positions.survivors()
        return self._layout(holders, keeping, stored | positions.read)

    def _layout(self, holders: list[Any], keeping: set[str], read: set[Any]) -> Layout:
        """A hidden state stays split from one stage to the next, unless anything else reads it."""
        problems, called = self._positions.problems, self._calls
        for stage in self._order:
            if called.count(stage.module) > 1:
                problems.setdefault(stage.path, f"runs {called.count(stage.module)} times in one call")
            if stage.path in problems and stage.module in self._layers:
                raise refusal(f"in {self._name}, {stage.path} {problems[stage.path]}")
        order = [s._replace(shares=s.path in self._positions.sharing, keeps=s.path in keeping) for s in self._order]
        head = next((s for s in order if s.module is self._head and s.path not in problems), None)
        order = [stage for stage in order if stage.module is not self._head]
        if set(called).issuperset(self._layers):  # one that tokens alone do not reach will get all positions
            stays = [not b.takes_whole and a.path not in read for a, b in zip(order, order[1:])]
        else:
            stays = [False] * (len(order) - 1)
        stages = [
            stage._replace(takes_whole=not takes_part, gives_whole=not gives_part)
            for stage, takes_part, gives_part in zip(order, [False, *stays], [*stays, False])
        ]
        takes_parts = head is not None and head.path == self._logits_of and head.path not in read
        return Layout(holders, stages, list(self._callers), head, takes_parts).changed((), problems)

    def _holder(self, is_innermost: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What a model collects from its layers will be gathered, so that any code may read it."""
        output = forward(*args, **kwargs)
        with without_modes():
            output = with_collected(output, lambda x, _: x.clone())
            if is_innermost:
                self._decoded = map_tensors(lambda x, _: x.clone(), output)
        return output

    def _note_read(self, value: Any) -> None:
        self._positions.read.update(map(self._positions.source_of, tensors_in(value)))

    def _loss(self, logits: Tensor, labels: Tensor, *_: object, **__: object) -> Tensor:
        self._logits_of = self._positions.source_of(logits)
        return torch.zeros((), device=self._device)

    def _with_ids(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        positions, arguments, path = self._positions, by_key(args, kwargs), self._paths[module]
        hidden = arguments.get(main_key(args))
        self._calls.append(module)
        follows = bool(self._order) and positions.source_of(hidden) == self._order[-1].path
        if module not in self._layers:
            is_fed = follows or (module is self._head and self._has_positions(hidden))
            if not is_fed or len(args) != 1 or kwargs or positions.stage is not None:
                return forward(*args, **kwargs)
        if not self._has_positions(hidden):
            raise refusal(
                f"in {self._name}, {path} does not take a hidden state of shape (batch, positions, ...) first"
            )
        stage = Stage(path, module, {main_key(args): {"": 1}}, set(), takes_whole=not follows)
        for key, value in arguments.items():
            self._note_read(None if follows and key == main_key(args) else value)
            for place, x in ((place, x) for place, x in leaves(value).items() if isinstance(x, Tensor)):
                stage.known.add(key)
                dims = [dim for dim, size in enumerate(x.shape) if size == self._length]
                is_mask = len(dims) > 1 or dims == [3] == [x.ndim - 1]
                if dims and not is_mask and positions.maker_of(x) is None:
                    stage.cuts.setdefault(key, {}).setdefault(place, dims[0])

        def given(x: Tensor, dim: int, is_hidden: bool) -> Tensor:
            return positions.given(self._hidden_state(path, x) if is_hidden else x, dim)

        def returned(x: Tensor) -> Tensor:
            if not self._has_positions(x):
                positions.object_to("does not return a hidden state of shape (batch, positions, ...) first")
                return x
            with without_modes():
                self._values[module] = x.clone()
            return positions.returned(x, may_change=module is self._head)

        self._order.append(stage)
        positions.stage = path
        output = with_main(stage.call(forward, args, kwargs, given), returned)
        positions.stage = None
        positions.sharing.update(filter(None, map(positions.maker_of, tensors_in(output))))
        return output

    def _check_attention(self, module: nn.Module, *args: Any, **options: Any) -> None:
        if self._positions.stage is None:
            raise refusal(f"{self._name} calls {self._paths[module]} from outside its layer")
        if problem := problem_with_call(self._length, self._length, *args, **options):
            self._positions.object_to(problem)
        if any(map(self._positions.maker_of, tensors_in((args[3:], options)))):
            self._positions.object_to("computes its own mask or bias for its attention")

    def _has_positions(self, x: object) -> bool:
        return isinstance(x, Tensor) and x.ndim > 2 and x.shape[:2] == (1, self._length)

    def _hidden_state(self, path: str, like: Tensor) -> Tensor:
        """Each stage starts from values of its own, which differ between the positions."""
        with without_modes():
            return made_up(path, (1, self._length, *like.shape[2:]), like.dtype, like.device)

    def _compare(self, layout: Layout) -> None:
        """Raise `_Differs` unless each stage gives its former values without the first and the last position."""
        tolerance = 1e-4 if self._device.type == "cpu" else 3e-3  # a GPU may multiply in TF32

        def check(_: nn.Module, query: Tensor, *args: Any, **options: Any) -> None:
            if problem := problem_with_call(self._length - 2, self._length, query, *args, **options):
                raise _Differs(problem)

        def on_part(stage: Stage, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            def part(x: Tensor, dim: int, is_hidden: bool) -> Tensor:
                return (self._hidden_state(stage.path, x) if is_hidden else x).narrow(dim, 1, self._length - 2).clone()

            def checked(x: Tensor) -> Tensor:
                whole = self._values[stage.module]
                own, size = whole[:, 1:-1], float(whole.nan_to_num(0, 0, 0).abs().max())
                if x.shape != own.shape or not torch.allclose(x, own, 0, tolerance * size):
                    raise _Differs("depends on the length of its input, on a position's place or on other positions")
                return whole.clone() if stage.gives_whole else x

            self._path = stage.path
            return with_main(stage.call(forward, args, kwargs, part), checked)

        def as_before(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            forward(*args, **kwargs)
            return self._decoded

        with self._rehearsing(check) as (_, stack, call):
            for stage in layout.with_head:
                wrap(stack, stage.module, partial(on_part, stage))
            wrap(stack, layout.holders[-1], as_before)
            call()

"""Finds out how a transformers model can run on a split sequence, by trying it twice on a few made-up tokens.

The first run shows which modules call an attention function, and so which list holds the layers. In the second,
attention is replaced by work on each position alone, and every stage gets a NaN at one position. If that reaches
another, the stage mixes positions in some other way. No weight can hide it, since 0 * NaN is NaN.
"""

from __future__ import annotations

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Dict, Iterator, Mapping, NamedTuple, Sequence, Union

import torch
from torch import Tensor, nn

from ..collectives.compat import BatchNorm, own_tensors
from ..collectives.errors import ShardError
from ..collectives.membership import resolve
from ..layout.mesh import Mesh
from ..parameters import fsdp
from ..parameters.patches import disguised
from ..parameters.record import device_of
from ..plans.transformers.families import CAUSAL_LOSS_TYPES
from ..plans.transformers.pretrained import is_pretrained
from ..trees import leaves, map_tensors, tensors_in
from . import compat
from .attention import check_implementation, problem_with_call, refusal
from .audit import Audit, Kind

Key = Union[int, str]  # of an argument
Cuts = Dict[Key, Dict[str, int]]  # for the tensors in each argument that may arrive whole, the dim of their positions
_LENGTHS = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47)


class Stage(NamedTuple):
    """A module that runs on each replica's own positions."""

    path: str
    module: nn.Module
    cuts: Cuts
    known: set[Key]  # the arguments that were tensors in the trial
    takes_whole: bool  # whether its hidden state arrives so
    gives_whole: bool  # whether its output is gathered


class Survey(NamedTuple):
    """How one transformers model is split."""

    holders: list[Any]  # the transformers models around the layers, outermost first
    stages: list[Stage]  # the layers in their order, and perhaps a last norm
    attention: list[nn.Module]
    head: nn.Module | None  # the output layer, if it can be a stage too
    loss_takes_parts: bool  # whether only the built-in causal loss reads the logits


def main_key(args: tuple[Any, ...]) -> Key:
    """Which of a stage's arguments is the hidden state."""
    return 0 if args else "hidden_states"


def with_main(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A stage's output, with its hidden state changed."""
    return type(output)([change(output[0]), *output[1:]]) if type(output) in (tuple, list) else change(output)


def by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Key, Any]:
    """A call's arguments, by position or by name."""
    return dict([*enumerate(args), *kwargs.items()])


def call_with(function: Callable[..., Any], arguments: dict[Key, Any]) -> Any:
    """Call with what `by_key` gave."""
    by_name = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*(value for key, value in arguments.items() if key not in by_name), **by_name)


def with_collected(output: Any, change: Callable[[Tensor, str], Tensor]) -> Any:
    """A model's output without its cache, and with what it has collected from its layers changed."""

    def field(value: Any, name: str) -> Any:
        return map_tensors(change, value, name) if isinstance(value, (tuple, list)) else value

    if isinstance(output, Mapping):
        return type(output)(**{name: field(value, name) for name, value in output.items() if not is_cache(value)})
    if type(output) is tuple:
        return tuple(field(value, f"item {i}") for i, value in enumerate(output) if not is_cache(value))
    return output


def is_cache(value: object) -> bool:
    """Whether `value` is one of transformers' caches."""
    return hasattr(value, "get_seq_length")


def wrap(stack: ExitStack, module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Until `stack` closes, the module's calls go to `wrapper(its forward, ...)`, inside its hooks."""
    stack.enter_context(disguised(module, type(module), {"forward": partial(wrapper, module.forward)}))


def survey(owner: Any, entry: nn.Module, lines: Sequence[Mesh]) -> Survey:
    """Try `owner`, a transformers model, by calling `entry`, which is that or its wrapper.

    All replicas along `lines` find the same, or raise alike, even if only some have a hook.
    """
    modes = [(module, module.training) for module in entry.modules()]
    try:
        entry.eval()
        with torch.no_grad(), _keeping_state(entry):
            return _Trial(owner, entry, lines).run()
    finally:
        fsdp.reshard(entry)
        for module, training in modes:
            module.training = training


@contextmanager
def _keeping_state(model: nn.Module) -> Iterator[None]:
    """Undo what a call does to buffers, and to modules that have only those, such as a RoPE that follows the length."""
    holders = [module for module in model.modules() if own_tensors(module)[1]]
    tables = [own_tensors(m)[1] for m in holders] + [vars(m) for m in holders if next(m.parameters(), None) is None]
    entries, values = list(map(dict, tables)), {x: x.clone() for x in model.buffers() if not x.is_inference()}
    try:
        yield
    finally:
        for table, old in zip(tables, entries):
            table.clear()
            table.update(old)
        for x, value in values.items():
            if not torch.equal(x, value):
                x.copy_(value)


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator and some GPU libraries raise a plain RuntimeError."""
    is_told = any(words in str(error) for words in ("can't allocate memory", "out of memory", "ALLOC_FAILED"))
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or (
        isinstance(error, RuntimeError) and is_told
    )


class _Seen:
    """What the trial has learnt of one module that may be a stage."""

    def __init__(self, path: str, module: nn.Module) -> None:
        self.path, self.module, self.calls = path, module, 0
        self.problems: list[str] = []
        self.cuts: Cuts = {}
        self.known: set[Key] = set()
        self.source: _Seen | None = None  # the stage whose output is its hidden state


class _Trial:
    def __init__(self, owner: Any, entry: nn.Module, lines: Sequence[Mesh]) -> None:
        self._owner, self._entry, self._lines, self._name = owner, entry, lines, type(owner).__name__
        self._paths = {module: path for path, module in owner.named_modules()}
        self._configs = {m: vars(m)["config"] for m in self._paths if compat.implementation_of(vars(m).get("config"))}
        numbers = {n for config in self._configs.values() for n in vars(config).values() if type(n) is int and n}
        self._tokens = next((n for n in _LENGTHS if all(number % n for number in numbers)), _LENGTHS[-1])
        self._audit = Audit(self._tokens)
        self._callers: set[str] = set()
        self._order: list[_Seen] = []
        self._mixer: str | None = None
        self._has_loss = False

    def run(self) -> Survey:
        owner, head = self._owner, self._owner.get_output_embeddings()
        check_implementation(owner, owner.config.get_text_config())
        self._call()
        callers = [owner.get_submodule(path) for path in sorted(set().union(*self._told(sorted(self._callers))))]
        path = self._path_of_layers(callers)
        layers = [_Seen(self._paths[layer], layer) for layer in dict.fromkeys(owner.get_submodule(path))]
        siblings = owner.get_submodule(path.rpartition(".")[0]).children()
        norms = [_Seen(self._paths[m], m) for m in siblings if m is not head and next(m.children(), None) is None]
        heads = [_Seen(self._paths[head], head)] if isinstance(head, nn.Module) and head in self._paths else []
        holders = [m for m in self._paths if is_pretrained(m) and layers[0].module in set(m.modules())]
        is_causal = getattr(owner, "loss_type", None) in CAUSAL_LOSS_TYPES and not compat.has_own_loss(owner)
        has_labels = bool(heads) and is_causal and len(holders) > 1 and owner.can_generate()

        with ExitStack() as stack:
            for kind, group in ((self._layer, layers), (self._norm, norms), (self._head, heads)):
                for seen in group:
                    wrap(stack, seen.module, partial(kind, seen))
            for holder in holders:
                wrap(stack, holder, self._holder)
            for part in (part for seen in layers for part in seen.module.children()):
                stack.enter_context(part.register_forward_hook(self._after_part))
            stack.enter_context(
                disguised(owner, type(owner), compat.as_loss_function(self._loss) if has_labels else {})
            )
            with self._audit:
                output = self._call(has_labels)

        if self._audit.leaked or any(map(self._audit.is_from_inside, tensors_in(output))):
            layers[-1].problems.append("hands the model more than its hidden state, which holds for all its positions")
        for seen in layers:
            seen.problems += [f"runs {seen.calls} times in one call"] if seen.calls > 1 else []
            norm = next((m for m in seen.module.modules() if isinstance(m, BatchNorm)), None)
            seen.problems += [] if norm is None else [f"has a {type(norm).__name__}, which averages over positions"]
        # A replica that holds no heads sees less than the others.
        problems = [f"{seen.path} {problem}" for seen in layers for problem in seen.problems]
        mine = [self._mixer, problems, [seen.path for seen in norms + heads if seen.problems or seen.calls != 1]]
        mixers, all_problems, all_unfit = zip(*self._told(mine))
        replaced = [a for a, b in zip(self._order, self._order[1:]) if b.source is not a]
        read = set().union(*self._told([s.path for s in self._order if s in self._audit.read or s in replaced]))
        self._audit.read.update(seen for seen in self._order if seen.path in read)
        for problem in filter(None, [*mixers, *(each for theirs in all_problems for each in theirs)]):
            raise refusal(f"in {self._name}, {problem}")
        fit = [seen for seen in self._order if not any(seen.path in theirs for theirs in all_unfit)]
        has_head = bool(heads) and heads[0] in fit
        takes_parts = has_head and self._has_loss and heads[0] not in self._audit.read
        stages = self._stages([seen for seen in fit if seen not in heads])
        if not all(seen.calls for seen in layers):  # one that tokens alone do not reach will get all positions
            stages = [stage._replace(takes_whole=True, gives_whole=True) for stage in stages]
        return Survey(holders, stages, callers, head if has_head else None, takes_parts)

    def _stages(self, order: list[_Seen]) -> list[Stage]:
        """A hidden state stays split from one stage to the next, unless anything else reads it."""
        stays = [b.source is a and a not in self._audit.read for a, b in zip(order, order[1:])]
        return [
            Stage(seen.path, seen.module, seen.cuts, seen.known, not takes_part, not gives_part)
            for seen, takes_part, gives_part in zip(order, [False, *stays], [*stays, False])
        ]

    def _told(self, value: Any) -> list[Any]:
        """The `value` of all replicas of the step."""
        values = [value]
        for line in self._lines:
            values = [each for theirs in resolve(line).exchange(values) for each in theirs]
        return values

    def _call(self, has_labels: bool = False) -> Any:
        tokens = torch.ones(1, self._tokens, dtype=torch.long, device=device_of(self._owner))
        padding = torch.ones_like(tokens)
        padding[0, -1] = 0  # so that the model makes its masks
        inputs = {"input_ids": tokens, "attention_mask": padding, **({"labels": tokens} if has_labels else {})}
        try:
            with compat.redirected({m: partial(self._attend, m) for m in self._configs if not is_pretrained(m)}):
                return self._entry(**inputs)
        except ShardError:
            raise
        except Exception as error:
            if _is_out_of_memory(error):  # which says nothing about the model, and which callers may catch
                raise
            raise refusal(
                f"{self._name} failed in a trial on {self._tokens} input_ids, with a stand-in for its attention and "
                f"NaNs in its layers: {error!r:.200}",
                "if a hook of yours objects to those, let it start after the step's next call; else leave out "
                "context_axis",
            ) from error

    def _path_of_layers(self, callers: list[nn.Module]) -> str:
        lists = [path for module, path in self._paths.items() if isinstance(module, nn.ModuleList)]
        found = {next((path for path in lists if self._paths[m].startswith(f"{path}.")), "") for m in callers}
        if not found:
            raise refusal(f"{self._name} mixes positions by code of its own, not by transformers' attention interface")
        if len(found) > 1 or not all(found):
            places = " and ".join(path or "a module outside any" for path in sorted(found, reverse=True))
            raise refusal(f"the attention of {self._name} does not lie in one list of layers, but in {places}")
        return found.pop()

    def _attend(
        self,
        module: nn.Module,
        _: object,
        __: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *masks: object,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Stands in for attention. Each position's result depends on its own query, key and value."""
        self._callers.add(self._paths[module])
        audit = self._audit
        if audit.problems is not None:
            masks += (options.pop("attention_mask"),) if "attention_mask" in options else ()
            made = [name for name, x in options.items() if isinstance(x, Tensor) and audit.is_from_inside(x)]
            problems = [problem_with_call(query, key, value, audit.length, options)]
            problems += [f"computes {name} for its attention" for name in made]
            problems += ["gives its attention more than a mask by position"] if len(masks) > 1 else []
            problems += ["computes its own mask"] if any(map(audit.is_from_inside, tensors_in(masks))) else []
            audit.problems += filter(None, problems)
        out = query.sum(-1, keepdim=True).expand(*query.shape[:-1], value.shape[-1])
        for x in (key, value):
            out = out + x.sum((1, 3), keepdim=True) if x.shape[2] == query.shape[2] else out
        return out.tanh().to(value.dtype).transpose(1, 2).contiguous(), None

    def _holder(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What a model collects from its layers will be gathered, so that any code may read it."""
        output = forward(*args, **kwargs)
        return self._peek(lambda: with_collected(output, lambda x, _: x.nan_to_num()))

    def _layer(self, seen: _Seen, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seen.calls += 1
        hidden = by_key(args, kwargs).get(main_key(args))
        if not self._order and isinstance(hidden, Tensor) and self._peek(lambda: hidden.ndim > 2 and len(hidden) == 1):
            self._audit.length = max(self._peek(lambda: hidden.shape[1]), self._tokens)  # a prompt may have been added
        if not self._has_positions(hidden):
            seen.problems.append("does not take a hidden state of shape (batch, positions, ...) first")
            return forward(*args, **kwargs)
        return self._stage(seen, forward, args, kwargs)

    def _norm(self, seen: _Seen, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seen.calls += 1
        follows = len(args) == 1 and bool(self._order) and self._audit.name_of(args[0]) is self._order[-1]
        if not follows or kwargs or self._audit.problems is not None:
            return forward(*args, **kwargs)
        return self._stage(seen, forward, args, kwargs)

    def _head(self, seen: _Seen, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seen.calls += 1
        if len(args) != 1 or kwargs or not self._has_positions(args[0]) or self._audit.problems is not None:
            return forward(*args, **kwargs)
        logits = self._stage(seen, forward, args, kwargs)
        if isinstance(logits, Tensor):
            self._audit.watch(logits, seen, may_change=True)
        return logits

    def _loss(self, logits: Tensor, labels: Tensor, *_: object, **__: object) -> Tensor:
        self._has_loss = bool(self._order) and self._audit.name_of(logits) is self._order[-1]
        return torch.zeros((), device=logits.device)

    def _stage(self, seen: _Seen, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run `forward` with a NaN in the middle of each float argument that has positions."""
        audit, arguments = self._audit, by_key(args, kwargs)
        kinds: dict[Tensor, Kind] = {}

        def marked(key: Key, x: Tensor, path: str) -> Tensor:
            seen.known.add(key)
            dims = [dim for dim, size in enumerate(x.shape) if size == audit.length]
            if key == main_key(args):
                dims, seen.source = [1], next((each for each in self._order[-1:] if audit.name_of(x) is each), None)
            if seen.source is None or key != main_key(args):
                audit.read.add(audit.name_of(x))
            if not dims or audit.is_from_inside(x):
                return x
            if len(dims) > 1 or dims == [3] == [x.ndim - 1]:
                kinds[x] = Kind.MASK
                return x
            seen.cuts.setdefault(key, {})[path] = dims[0]
            is_float = x.is_floating_point() or x.is_complex()
            if is_float:
                x = x.clone()
                x.select(dims[0], audit.length // 2).fill_(math.nan)
            kinds[x] = Kind.DATA if is_float else Kind.INDEX
            return x

        def cleaned(x: Any) -> Any:
            if not self._has_positions(x):
                seen.problems.append("does not return a hidden state of shape (batch, positions, ...) first")
                return x
            if self._is_mixed(x):
                seen.problems.append("mixes positions outside transformers' attention interface")
            elif not x[0, audit.length // 2].isnan().any():
                seen.problems.append("hides a NaN, so that it is unknown whether it mixes positions")
            audit.watch(x := x.nan_to_num(), seen)
            return x

        for key, value in arguments.items():
            changed = self._peek(partial(map_tensors, partial(marked, key), value))
            arguments[key] = changed if key in seen.cuts else value  # layers may share things through a dict
        audit.enter(kinds, seen.problems)
        output = call_with(forward, arguments)
        audit.problems = None
        self._order.append(seen)
        return self._peek(lambda: with_main(output, cleaned))

    def _after_part(self, module: nn.Module, _: object, output: object) -> None:
        """Find the first child of a layer that mixes positions, for the error to name."""
        first = next(iter(leaves(output).values()), None)
        if self._mixer is None and self._has_positions(first) and self._peek(lambda: self._is_mixed(first)):
            self._mixer = (
                f"{self._paths[module]}, a {type(module).__name__}, mixes positions outside transformers' attention "
                "interface, as convolutions, state-space layers and a model's own attention code do"
            )

    def _has_positions(self, x: object) -> bool:
        return isinstance(x, Tensor) and self._peek(lambda: x.ndim > 2 and x.shape[:2] == (1, self._audit.length))

    def _is_mixed(self, x: Any) -> bool:
        return bool(x[0, torch.arange(self._audit.length) != self._audit.length // 2].isnan().any())

    def _peek(self, function: Callable[[], Any]) -> Any:
        """`function()`, unseen by the audit."""
        was_paused, self._audit.is_paused = self._audit.is_paused, True
        try:
            return function()
        finally:
            self._audit.is_paused = was_paused

"""Giving a model a file's state as `load_state_dict` would, without holding a second copy of it.

A tensor is read straight into its place, unless it is under a *hooked* module: one with a load pre-hook or its own
`_load_from_state_dict`. Such code may rename, change or drop what it is given, so each hooked module gets a real state
dict of all that is under it, one at a time.
"""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from typing import Any, Container, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..collectives.cuts import Shape, itemsize
from ..collectives.errors import ShardValueError
from ..compat import torch as compat
from ..parameters.edits import undone_on_error
from ..parameters.fsdp import local_part
from ..parameters.holding import Holding, holding_of
from ..parameters.quantised import is_quantised
from ..parameters.split import SplitTensor
from .format.container import pieces
from .format.metadata import OPTIMIZER, VALUES, Contents, is_ours, reading_metadata
from .format.reader import Reader
from .format.values import decode
from .frozen import changed, frozen_names
from .participants import Participants
from .shares import Share, share_of
from .state import DEFAULT_METADATA, ModelState, plain_name

_OWN_HOOKS = ("poptorch_shard.", "torch.distributed.fsdp.")


class ModelLoader:
    """Checks that a file fits the model, when it is made. Only `load` changes the model.

    `empty` are the model's tensors that have memory, but no values yet.

    Attributes:
        keys: for each name that the file has a tensor for, that tensor's key. Tied weights share one.
        nbytes: about how much `load` reads.
    """

    def __init__(
        self,
        participants: Participants,
        model: nn.Module,
        file: Reader,
        contents: Contents,
        strict: bool,
        empty: Container[Tensor] = (),
    ) -> None:
        self._participants, self._model, self._file, self._contents = participants, model, file, contents
        self._strict, self._state = strict, ModelState(model)
        self.keys = _keys_by_name(file, contents, self._state)
        with reading_metadata():
            self._values = {name: decode(value, file.read) for name, value in contents.values.items()}
            self._metadata = self._state.metadata  # a file that says nothing of versions is taken for a current one
            if contents.modules is not None:
                self._metadata = {plain_name(key): decode(notes, file.read) for key, notes in contents.modules.items()}
        # The frozen parameters that the file has left out, and that stay as they are
        self._kept = {name: contents.frozen[name] for name in frozen_names(self._state) if name in contents.frozen}
        self._check_kept(empty)

        modules = [(_prefix(path), module) for path, module in model.named_modules(remove_duplicate=False)]
        self._by_hooked: dict[str, list[str]] = {prefix: [] for prefix, module in modules if _is_hooked(module)}
        self._setters = {prefix + compat.EXTRA_STATE for prefix, module in modules if _takes_extra_state(module)}
        self._in_place: dict[int, tuple[Share, str]] = {}  # with its key, by the tensor's id
        self._missing: list[str] = []
        self._unexpected: list[str] = []
        self._errors: list[str] = []
        self.nbytes = 0
        doubts = self._sort_names()
        # A post-hook may strike names off the lists. Only running the hooks tells, so their work must be undoable.
        forgiving = {prefix for prefix, module in modules if _users(compat.load_hooks(module, "post"))}
        self._refuse(*([n for n in names if _outermost(n, forgiving) is None] for names in self._mismatches()))
        self._is_in_doubt = doubts or (strict and any(self._mismatches()))
        participants.work(self._compare_tied())
        participants.work(self._compare_quantised())

    def load(self) -> None:
        """Fill the model, and run its hooks."""
        with ExitStack() as stack:
            if self._is_in_doubt:
                tensors = [t for t in (*self._model.parameters(), *self._model.buffers()) if not is_lazy(t)]
                stack.enter_context(undone_on_error(self._model)).extend((t, t.detach().clone()) for t in tensors)
            else:
                self._participants.changes_begin()
            self._participants.work(
                step for share, key in self._in_place.values() for step in share.fill(self._file, key)
            )
            self._visit(self._model, "", None)
            if self._errors:
                raise ShardValueError(f"the model refuses it: {' '.join(self._errors[:5])}")
            self._refuse(*self._mismatches())
            self._file.check_unchanged()
            self._participants.tell()
        self._participants.changes_begin()

    def stored_tensors(self) -> set[Tensor]:
        """The model's tensors that a checkpoint holds."""
        return {target for target in self._state.targets.values() if isinstance(target, Tensor)}

    def skipped_tensors(self) -> set[Tensor]:
        """Those of them that `load` has found no values for."""
        missing = (self._state.targets.get(plain_name(name)) for name in self._missing)
        return {target for target in missing if isinstance(target, Tensor)}

    def warnings(self) -> Iterator[str]:
        """What `load` went on without."""
        if any(mismatches := self._mismatches()):
            yield f"was loaded in part: {list_names(*mismatches)}"

    def _check_kept(self, empty: Container[Tensor]) -> None:
        comparable = {name: x for name, x in self._kept.items() if self._state.targets[name] not in empty}
        if self._strict and (others := changed(self._participants, self._state, comparable)):
            raise ShardValueError(
                f"it holds only what trains, and was saved with other frozen weights than this model's ({some(others)}"
                "); load those first, or pass strict=False"
            )

    def _sort_names(self) -> bool:
        """Decide where each name goes. Returns whether a hook is to get something that does not fit as it is."""
        state, doubts = self._state, False
        for name in {**state.entries, **self.keys, **self._values}:
            hooked = _outermost(name, self._by_hooked)
            target: Any = state.targets.get(name)
            is_stored = name in self.keys or name in self._values
            is_tensor = name in self.keys and name in state.first_names and name not in self._setters
            if hooked is not None:
                self._by_hooked[hooked] += [name] * is_stored
                if is_tensor and (target in state.specs or target.is_meta):  # which no hook can mend
                    self._check_shape(name, state.share(name, target).shape)
                elif is_tensor:
                    doubts |= is_lazy(target) or self._file.tensors[self.keys[name]].shape != target.shape
                doubts |= name not in state.entries or (self._strict and not is_stored and name not in self._kept)
            elif is_tensor:
                share = state.share(name, target)
                self._check_shape(name, share.shape)
                self._in_place[id(target)] = share, self.keys[name]
            elif not is_stored:
                self._missing.append(state.own_names[name])
            elif name not in self._setters:
                self._unexpected.append(name)
            if is_tensor and state.first_names[name] == name and not is_lazy(target):
                self.nbytes += local_part(target).numel() * itemsize(self._file.tensors[self.keys[name]].dtype)
        return doubts

    def _check_shape(self, name: str, shape: Shape) -> None:
        if (stored := self._file.tensors[self.keys[name]].shape) != shape:
            raise ShardValueError(
                f"it is a checkpoint of another model: {name} has shape {stored} there and {shape} here"
            )

    def _compare_tied(self) -> Iterator[int]:
        file, state = self._file, self._state
        for name, first in state.first_names.items():
            if self.keys.get(name) == self.keys.get(first):
                continue
            share, keys = state.share(name, state.entries[name]), (self.keys[name], self.keys[first])
            for each in (name, first):
                self._check_shape(each, share.shape)
            for piece in (piece for box, _ in share.parts for piece in pieces(box, share.dtype)):
                if not torch.equal(*(file.read(k, piece).to(share.dtype).view(-1).view(torch.uint8) for k in keys)):
                    raise ShardValueError(f"{first} and {name} are tied in this model but differ in the checkpoint")
                yield 0

    def _compare_quantised(self) -> Iterator[int]:
        """Such a weight takes only the values that it has, so filling it changes nothing, or raises."""
        for target in self._state.targets.values():
            if id(target) in self._in_place and is_quantised(local_part(target)):
                share, key = self._in_place.pop(id(target))
                yield from (0 for _ in share.fill(self._file, key))

    def _visit(self, module: nn.Module, prefix: str, given: dict[str, Any] | None) -> None:
        """Torch's own walk. `given` is the state dict for `module` if it is under a hooked one."""
        plain = plain_name(prefix)
        if given is None and _is_hooked(module):
            given = {}
            self._participants.work(self._read_state_dict(prefix, given))
        if given is not None:
            notes = dict(self._metadata.get(plain, DEFAULT_METADATA))
            compat.load_own_state(module, given, prefix, notes, self._missing, self._unexpected, self._errors)
        elif _takes_extra_state(module):
            if (name := plain + compat.EXTRA_STATE) in self._values:
                module.set_extra_state(self._values[name])
            elif name in self.keys:
                module.set_extra_state(self._file.read(self.keys[name]))
        for name, child in compat.own_modules(module).items():
            inner = f"{prefix}{name}."
            self._visit(
                child, inner, None if given is None else {k: v for k, v in given.items() if k.startswith(inner)}
            )
        for hook in compat.load_hooks(module, "post"):
            hook(module, compat.IncompatibleKeys(self._missing, self._unexpected))

    def _read_state_dict(self, prefix: str, given: dict[str, Any]) -> Iterator[int]:
        """Read a hooked module's state dict into `given`: split weights as such, and all else whole."""
        state, plain = self._state, plain_name(prefix)
        for name in self._by_hooked[plain]:
            own_name = state.own_names.get(name, prefix + name[len(plain) :])
            entry: Any = state.entries.get(name)
            if name in self._values:
                given[own_name] = self._values[name]
                continue
            shape, dtype, _, _ = self._file.tensors[self.keys[name]]
            spec = state.specs.get(entry) if isinstance(entry, Tensor) else None
            if spec is None:
                given[own_name] = value = torch.empty(shape, dtype=dtype, device="cpu")
            else:
                holding = holding_of(entry) or Holding.here(spec)
                given[own_name] = value = SplitTensor(
                    torch.empty(holding.local_shape, dtype=dtype, device="cpu"), holding
                )
            yield from share_of(name, value).fill(self._file, self.keys[name])

    def _mismatches(self) -> tuple[list[str], list[str]]:
        """The names that only the model has, and those that only the file has."""
        missing, unexpected = (list(dict.fromkeys(map(plain_name, n))) for n in (self._missing, self._unexpected))
        return [n for n in missing if n not in self._kept], [n for n in unexpected if n not in self._contents.aliases]

    def _refuse(self, missing: list[str], unexpected: list[str]) -> None:
        if not self._strict or not (missing or unexpected):
            return
        if left_out := [name for name in missing if name in self._contents.frozen]:
            raise ShardValueError(
                f"it was saved with trainable_only and lacks {some(left_out)}, which this model trains; freeze the "
                "model as it was, or pass strict=False"
            )
        lists = list_names(missing, unexpected)
        if is_ours(self._file):
            raise ShardValueError(f"it is a checkpoint of another model: {lists}; to load the rest, pass strict=False")
        raise ShardValueError(
            f"it holds plain weights whose names are not the model's: {lists}. If transformers wrote it, pass the "
            "transformers model itself, or use ps.hf.from_pretrained; to load the rest, pass strict=False"
        )


def list_names(missing: list[str], unexpected: list[str]) -> str:
    """Says which names only the model has, and which only the file."""
    sides = (("it", missing), ("the model", unexpected))
    return "; ".join(f"{who} lacks {some(names)}" for who, names in sides if names)


def some(names: list[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _keys_by_name(file: Reader, contents: Contents, state: ModelState) -> dict[str, str]:
    """Weights may be tied in the file, in the model or in both."""
    keys = {**{key: key for key in file.tensors if not key.startswith((OPTIMIZER, VALUES))}, **contents.aliases}
    tied = {state.first_names[name]: key for name, key in keys.items() if name in state.first_names}
    return {**{name: tied[first] for name, first in state.first_names.items() if first in tied}, **keys}


def _prefix(path: str) -> str:
    return plain_name(f"{path}." if path else "")


def _outermost(name: str, prefixes: Container[str]) -> str | None:
    """The shortest of the modules' `prefixes` that `name` has."""
    starts = itertools.accumulate((f"{part}." for part in name.split(".")[:-1]), initial="")
    return next((start for start in starts if start in prefixes), None)


def _users(functions: list[Any]) -> list[Any]:
    """Those that are not this package's own or `fully_shard`'s, which only check and cut shards."""
    return [f for f in functions if not str(getattr(f, "__module__", "")).startswith(_OWN_HOOKS)]


def _is_hooked(module: nn.Module) -> bool:
    return bool(_users(compat.load_hooks(module, "pre") + compat.load_override(module)))


def _takes_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state

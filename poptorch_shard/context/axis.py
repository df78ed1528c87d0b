"""A step's context axis: which models it splits, when they are tried, and the blocks in which they are split."""

from __future__ import annotations

import inspect
import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Dict, Iterator, Tuple

from torch import nn

from ..collectives.membership import resolve
from ..compat import peft as compat
from ..compat.torch import is_compiled_in_place
from ..compat.transformers import implementation_of
from ..layout.mesh import Mesh
from ..nn.layers import ParallelLayer
from ..nn.streams import Streams
from ..parameters.adapters import adapter_configs
from ..parameters.record import record_of
from ..plans.transformers.pretrained import is_pretrained
from ..plans.transformers.unmade_logits import hides_logits, is_watched
from ..plans.wrappers import core_of, is_compiled
from ..trees import leaves, map_tensors
from .hooks import HookedStages
from .logits import UngatheredLogits
from .model import NO_CACHE, SplitModel
from .stages import Layout, is_cache, refusal, with_collected
from .trial import find_layout

Arguments = Tuple[Tuple[Any, ...], Dict[str, Any]]  # of a call, by position and by name


class Context:
    """A step's context axis, and the transformers models whose sequences it splits."""

    def __init__(self, model: nn.Module, line: Mesh, data: Mesh | None) -> None:
        self._model, self._line, self._streams = model, line, Streams(line)
        self._lines = [each for each in (line, *record_of(model).axes, data) if each is not None and each.size() > 1]
        self._splits: list[SplitModel] = []
        self._layouts: list[Layout] = []
        self._tried: list[Any] | None = None  # the model's structure at its last trial
        self._warned_of: set[str] = set()
        self._find_owners()

    def _find_owners(self) -> None:
        model = self._model
        self._owners = _owners_in(model)
        if not self._owners:
            raise refusal(
                f"this {type(model).__name__} holds no transformers model that takes input_ids and an attention_mask",
                "in a model of your own, use ps.nn.ring_attention or a ShardTensor",
            )
        for owner in self._owners:
            if getattr(owner.config, "is_encoder_decoder", False):
                raise refusal(f"{type(owner).__name__} has an encoder and a decoder, and so two sequences")
        for path, module in model.named_modules():
            if is_compiled(module) or is_compiled_in_place(module):
                raise refusal(f"{path or 'the model'} is compiled", "pass it without torch.compile")
            if isinstance(module, ParallelLayer) and getattr(module, "sequence_dim", None) is not None:
                raise refusal(f"{path} splits it over the tensor axis already", "shard it without sequence_dim")
        for name, config in adapter_configs(model).items():
            for field, what in compat.POSITIONAL_VARIANTS.items():
                if getattr(config, field, None):
                    raise refusal(f"the adapter {name!r} is {what}", f"leave out its {field}, or context_axis")

    def prepare(self, batch: Arguments) -> None:
        """Check a step's arguments. Try the models at the first call, and when they have changed."""
        for name, value in {**leaves(batch[0], "args"), **leaves(batch[1])}.items():
            if is_cache(value) or (value is True and name.rstrip("']").endswith("use_cache")):
                raise refusal(f"{name} asks for a cache, which would hold only one replica's positions", NO_CACHE)
        if (structure := _structure_of(self._model)) != self._tried:
            self._tried = None
            self._find_owners()
            self._layouts, self._tried = list(map(find_layout, self._owners)), structure
        self._splits = list(map(self._split, self._layouts))

    def _split(self, layout: Layout) -> SplitModel:
        """All replicas split alike, even if only some have a hook."""
        hooked = HookedStages.of(layout)
        for line in self._lines:
            told = resolve(line).exchange(list(hooked))
            hooked = HookedStages(*(sorted(set().union(*paths)) for paths in zip(*told)))
        whole = hooked.whole(layout)
        if not self._warned_of.issuperset(whole):
            self._warned_of.update(whole)
            warnings.warn(
                f"context_axis saves no memory or time in {', '.join(whole)}: every replica computes all positions "
                "there, since a hook or a stored value needs them. A hook on a layer costs less than one inside it",
                stacklevel=2,
            )
        return SplitModel(layout.changed(hooked.outside, whole), self._line, hooked)

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """Around the model's calls and their backward passes, which may run the layers again."""
        self._streams.synchronise(self._model)  # whole work must draw the same numbers on all members
        with ExitStack() as stack:
            for split in self._splits:
                split.patch_stages(stack)
            yield

    def drop_caches(self) -> None:
        """Give the models in a dense rehearsal outputs without a cache, as split ones have."""
        for owner in self._owners:
            owner.register_forward_hook(lambda _, __, output: with_collected(output, lambda x, _: x))

    def can_hide_logits(self) -> bool:
        """Whether only transformers' code and ours sees the logits on their way to the step."""
        core = self._owners[0]
        return core_of(self._model) is core and hides_logits(core) and not is_watched(self._model)

    @contextmanager
    def calling(self, only_loss: bool = False, defers_logits: bool = False) -> Iterator[None]:
        """Around calls of the model, of whose output the caller may need `only_loss`."""
        with ExitStack() as stack:
            for split in self._splits:
                split.begin_call()
                split.patch_output(stack, only_loss, defers_logits)
            yield

    def call(self, part: Arguments, only_loss: bool = False, defers_logits: bool = False) -> Any:
        """The model's output."""
        with self.calling(only_loss, defers_logits):
            return self._model(*part[0], **part[1])

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Around a backward pass, in which a checkpoint may call a whole model again."""
        with ExitStack() as stack:
            for split in self._splits:
                split.patch_output(stack)
            yield

    def infer(self, part: Arguments) -> Any:
        """The model's output, without gradients. Logits that a wrapper neither reads nor keeps are never gathered."""
        is_wrapped = core_of(self._model) is not self._owners[0]
        output = self.call(part, defers_logits=is_wrapped)
        kept = [split.logits.gather_kept() for split in self._splits if is_wrapped]
        if any(kept):
            output = map_tensors(lambda x, _: x.make() if isinstance(x, UngatheredLogits) else x, output)
        return output


def _structure_of(model: nn.Module) -> list[Any]:
    """A value that changes when a module, its mode, its `forward` or the choice of adapters does."""
    return [
        (path, m, type(m), m.training, vars(m).get("forward"), is_compiled_in_place(m), compat.adapter_state(m))
        for path, m in model.named_modules(remove_duplicate=False)
    ]


def _owners_in(module: nn.Module) -> list[Any]:
    """The outermost transformers models that can be called on tokens alone."""
    if is_pretrained(module) and implementation_of(vars(module).get("config")):
        signature = inspect.signature(module.forward)
        try:
            signature.bind(input_ids=None, attention_mask=None)
        except TypeError:
            pass
        else:
            return [module]
    return list(dict.fromkeys(owner for child in module.children() for owner in _owners_in(child)))

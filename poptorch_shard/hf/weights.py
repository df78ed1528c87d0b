"""What transformers' loader does to a new model, around `parallelize`: dtypes, ties, fresh weights and the report."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterator

import torch
from torch import nn

from ..checkpoint.format.container import box_of, pieces
from ..checkpoint.participants import Participants
from ..checkpoint.restore import some
from ..collectives.errors import ShardValueError
from ..compat import transformers as compat
from ..parameters.record import device_of
from ..plans.wrappers import bare
from .adapting import fill_copies, with_adapter
from .deferred import Deferred, values_in
from .filling import fill
from .folder import Folder
from .keys import Converted, DenseModel, convert, state_tensors
from .quantising import Quantising


def shard_and_fill(
    participants: Participants,
    model: Any,
    shard: Callable[[nn.Module], object],
    folder: Folder,
    settings: Any,
    stored_config: dict[str, Any],
    adapter: Any,
    quantising: Quantising | None,
) -> tuple[nn.Module, Any]:
    """Load a dense, untied meta `model` with transformers' `settings`, give it any new `adapter`, and `shard` it.

    Returns the model or peft's around it, and the loading info.
    """
    found, unexpected, misfits = _find_weights(model, folder, settings)
    missing = state_tensors(model).keys() - found.keys() - misfits.keys()
    if quantising is not None:
        quantising.choose(model)
    _tie(participants, model, found, missing)
    tensors = state_tensors(model)
    filled = {id(tensors[name]) for name in found}
    absent = {name for name, x in tensors.items() if id(x) not in filled}
    mismatched = {(name, misfit.stored, misfit.wanted) for name, misfit in misfits.items()}
    info = compat.loading_info(model, missing & absent, unexpected, mismatched)
    if info.missing_keys:
        _refuse_lost(model, info.missing_keys, stored_config)

    outer = model if adapter is None else with_adapter(model, adapter)
    participants.tell()  # so that all go on to the plan's collectives, or none
    shard(outer)
    base = model if adapter is None else bare(outer)
    if renamed := sorted(found.keys() - state_tensors(base).keys()):
        raise ShardValueError(f"the plan leaves no place for {some(renamed)}; its functions must keep the names")
    if quantising is not None:
        participants.work(quantising.read(base, found))
    fill(participants, base, folder, found, made_anew=state_tensors(base).keys() - (tensors.keys() - absent))
    if adapter is not None:
        fill_copies(outer)
        outer.to(device_of(base))
    for x in state_tensors(model).values():
        compat.mark_loaded(x)
    if participants.position == 0:
        compat.log_report(model, settings, info)
    return outer, info


def _find_weights(model: Any, folder: Folder, settings: Any) -> Converted:
    """What the folder has for the model, whose tensors get the dtypes that they are to be read in."""
    dense = DenseModel(model)
    for name, dtype in compat.planned_dtypes(settings, dense.tensors).items():
        dense.tensors[name] = dense.tensors[name].to(dtype)
    converted = convert(folder, dense, settings.weight_mapping)
    compat.set_conversions(model, settings.weight_mapping)
    for misfit in converted.misfits.values() if not settings.ignore_mismatched_sizes else ():
        raise ShardValueError(f"{misfit.description}; to initialise it anew, pass ignore_mismatched_sizes=True")
    for name, x in state_tensors(model).items():
        if name in converted.found:
            x.data = x.data.to(dense.tensors[name].dtype)
        x.requires_grad_(isinstance(x, nn.Parameter) and x.is_floating_point())  # even if it was built frozen
    return converted


def _tie(participants: Participants, model: Any, found: dict[str, Deferred], missing: set[str]) -> None:
    """Tie the weights that the config ties, unless the files have different ones. Updates `found` and `missing`."""
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in found and source in found and _differ(participants, found[target], found[source]):
            del model.all_tied_weights_keys[target]
            if participants.position == 0:
                compat.loader_logger().warning(
                    f"{target} and {source} differ in the files, so they are not tied as the config says"
                )
        elif not missing & {target, source}:
            found.pop(target, None)
            missing.add(target)
    model.tie_weights(missing_keys=missing, recompute_mapping=False)


def _differ(participants: Participants, x: Deferred, y: Deferred) -> bool:
    """Whether two stored tensors differ. The members share the reading."""
    differs = x.meta.shape != y.meta.shape

    def steps() -> Iterator[int]:
        nonlocal differs
        all_pieces = list(pieces(box_of(x.meta.shape), x.meta.dtype))
        for piece in all_pieces[participants.position :: len(participants.grid[1])]:
            differs = differs or not torch.equal(values_in(x, piece), values_in(y, piece).to(x.meta.dtype))
            yield 0

    participants.work(steps())
    return any(participants.tell(differs))


def _refuse_lost(model: Any, missing: set[str], stored_config: dict[str, Any]) -> None:
    """Raise if the model that was saved had one of the `missing` weights too, so that it is no fresh one.

    The stored config says what that model was. Where it names no known class, it is taken for this one's base.
    """
    import transformers

    saved_as = (stored_config.get("architectures") or [""])[0]
    kind = type(model) if saved_as == type(model).__name__ else getattr(transformers, saved_as, None)
    config_class = type(model.config)
    is_described = stored_config.get("model_type") == config_class.model_type
    config = config_class.from_dict(copy.deepcopy(stored_config)) if is_described else copy.deepcopy(model.config)
    is_known = is_described and getattr(kind, "config_class", None) is config_class
    saved = compat.on_meta(kind, config) if is_known else compat.on_meta(type(model), config).base_model

    def inside(name: str, owner: Any) -> str:
        prefix = f"{owner.base_model_prefix}."
        return name[len(prefix) :] if name.startswith(prefix) else name

    had = {inside(name, saved) for name, _ in saved.named_parameters()}
    if lost := sorted(name for name in missing if inside(name, model) in had):
        raise ShardValueError(
            f"its files lack {some(lost)}, which a {type(saved).__name__} with its config has; use another copy. To "
            "go on without, build the model on the meta device, and call ps.load with strict=False and ps.materialize"
        )

"""What transformers' loader does to a new model, around `parallelize`: dtypes, ties, fresh weights and the report."""

from __future__ import annotations

import copy
from typing import Any, Iterator, Mapping

import torch
from torch import nn

from ..checkpoint.format.container import pieces, whole
from ..checkpoint.participants import Participants
from ..checkpoint.restore import some
from ..collectives.errors import ShardValueError
from ..compat import transformers as compat
from ..layout.mesh import Mesh
from ..nn.styles import Style
from ..parameters.record import device_of
from ..plans.parallelize import parallelize
from ..plans.wrappers import bare
from .adapting import fill_copies, with_adapter
from .deferred import Deferred, values_in
from .filling import fill
from .folder import Folder
from .keys import DenseModel, match, tensors_of


def shard_and_fill(
    participants: Participants,
    model: Any,
    mesh: Mesh,
    plan: Mapping[str, Style] | None,
    folder: Folder,
    settings: Any,
    stored_config: dict[str, Any],
    adapter: Any,
) -> tuple[nn.Module, Any]:
    """Load a dense, untied meta `model` with transformers' `settings` for it, and give it any new `adapter`.

    Returns the model or peft's around it, and the loading info.
    """
    from transformers.core_model_loading import build_glob_alternation
    from transformers.utils import logging
    from transformers.utils.loading_report import log_state_dict_report

    dense = DenseModel(model)
    logger: Any = logging.get_logger("transformers.modeling_utils")
    for pattern, dtype in settings.dtype_plan.items():  # the modules that are kept in float32
        for name in filter(build_glob_alternation([pattern])[0].search, list(dense.tensors)):
            dense.tensors[name] = dense.tensors[name].to(dtype)
    found, unexpected, mismatched = match(folder, dense, settings.weight_mapping)
    compat.set_conversions(model, settings.weight_mapping)
    for *_, words in mismatched.values() if not settings.ignore_mismatched_sizes else ():
        raise ShardValueError(f"{words}; to initialise it anew, pass ignore_mismatched_sizes=True")
    for name, x in tensors_of(model).items():
        if name in found:
            x.data = x.data.to(dense.tensors[name].dtype)
        x.requires_grad_(isinstance(x, nn.Parameter) and x.is_floating_point())  # even if it was built frozen

    missing = dense.tensors.keys() - found.keys() - mismatched.keys()
    for target, source in list(model.all_tied_weights_keys.items()):
        if target in found and source in found and _differ(participants, found[target], found[source]):
            del model.all_tied_weights_keys[target]
            if participants.position == 0:
                logger.warning(f"{target} and {source} differ in the files, so they are not tied as the config says")
        elif not missing & {target, source}:
            found.pop(target, None)
            missing.add(target)
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    tensors = tensors_of(model)
    filled = {id(tensors[name]) for name in found}
    absent = {name for name, x in tensors.items() if id(x) not in filled}
    info = compat.loading_info(model, missing & absent, unexpected, {(n, *m[:2]) for n, m in mismatched.items()})
    if info.missing_keys:
        _refuse_lost(model, info.missing_keys, stored_config)

    outer = model if adapter is None else with_adapter(model, adapter)
    participants.tell()  # so that all go on to the plan's collectives, or none
    parallelize(outer, mesh, plan)
    base = model if adapter is None else bare(outer)
    if renamed := sorted(found.keys() - tensors_of(base).keys()):
        raise ShardValueError(f"the plan leaves no place for {some(renamed)}; its functions must keep the names")
    fill(participants, base, folder, found, made_anew=tensors_of(base).keys() - (tensors.keys() - absent))
    if adapter is not None:
        fill_copies(outer)
        outer.to(device_of(base))
    for x in tensors_of(model).values():
        compat.mark_loaded(x)
    if participants.position == 0:
        log_state_dict_report(model, settings.pretrained_model_name_or_path, True, info, logger)
    return outer, info


def _differ(participants: Participants, x: Deferred, y: Deferred) -> bool:
    """Whether two stored tensors differ. The members share the reading."""
    differs = x.meta.shape != y.meta.shape

    def steps() -> Iterator[int]:
        nonlocal differs
        for piece in list(pieces(whole(x.meta.shape), x.meta.dtype))[
            participants.position :: len(participants.grid[1])
        ]:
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

"""The files of `ps.hf.Accelerator`. accelerate's own code writes them on the first replica, from dense tensors."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from torch import nn

from ..checkpoint.participants import Participants
from ..checkpoint.torch_file import fit_optimizer_state, fit_weights, read_mapped, split_tensors_in, write_dense
from ..collectives.errors import ShardValueError
from ..compat import accelerate as compat
from ..layout.mesh import Mesh
from .loading import load


class _Holder(nn.Module):
    """Stands for anything of which accelerate asks only the state dict."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self.state


def _check_writer(mesh: Mesh) -> None:
    if mesh.ranks[0] != 0:
        raise ShardValueError(f"accelerate writes files only on replica 0, and {mesh} begins with another; use ps.save")


def _weights_of(model: nn.Module) -> Any:
    """The state dict, in which a tied weight is one tensor."""
    state = model.state_dict(keep_vars=True)
    detached: dict[int, Any] = {}
    for name, value in state.items():
        state[name] = detached.setdefault(id(value), value.detach() if isinstance(value, nn.Parameter) else value)
    return state


def save(accelerator: Any, mesh: Mesh, state: Any, file: Any, safe_serialization: bool) -> None:
    """Write one object."""
    from accelerate import utils  # type: ignore[import-untyped, unused-ignore]

    _check_writer(mesh)
    write = partial(utils.save, f=file, safe_serialization=safe_serialization)
    if split_tensors_in(state):
        is_path = isinstance(file, (str, os.PathLike))
        write_dense(mesh, state, str(file), write, str(Path(file).parent) if is_path else None)
    elif accelerator.is_main_process:
        write(state)


def save_model(mesh: Mesh, model: nn.Module, folder: Any, write: Callable[[nn.Module], object]) -> None:
    """Call accelerate's `write` with a model that has the dense state dict."""
    _check_writer(mesh)
    write_dense(mesh, _weights_of(model), str(folder), lambda dense: write(_Holder(dense)), folder)


def save_state(accelerator: Any, mesh: Mesh, folder: Any, safe_serialization: bool) -> Path:
    """Write all that the accelerator has prepared, and each data replica's random state. Returns the folder."""
    from accelerate import checkpointing  # type: ignore[import-untyped, unused-ignore]

    _check_writer(mesh)
    project, prepared = accelerator.project_configuration, compat.prepared_by(accelerator)
    if project.automatic_checkpoint_naming:
        folder = os.path.join(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    with Participants(mesh, f"cannot save {folder}") as participants:
        participants.agree_on_target(folder)
        if accelerator.is_main_process:
            if project.automatic_checkpoint_naming and os.path.exists(folder):
                raise ShardValueError("it exists already; set project_configuration.iteration to the next free number")
            os.makedirs(folder, exist_ok=True)
    weights = list(map(_weights_of, prepared.models))
    for hook in compat.save_hooks(accelerator):
        hook(prepared.models, weights, folder)
    states = {
        "models": weights,
        "optimizers": [each.state_dict() for each in prepared.optimizers],
        "registered": [each.state_dict() for each in prepared.registered],
    }
    write_files = partial(
        checkpointing.save_accelerator_state, folder, process_index=accelerator.process_index, step=accelerator.step
    )

    def write(dense: Any) -> None:
        others = list(map(_Holder, dense["optimizers"])), prepared.schedulers, prepared.loaders
        write_files(dense["models"], *others, scaler=accelerator.scaler, safe_serialization=safe_serialization)
        for index, state in enumerate(dense["registered"]):
            checkpointing.save_custom_state(_Holder(state), folder, index)

    write_dense(mesh, states, str(folder), write, folder)
    with Participants(mesh, f"cannot save {folder}") as participants:
        if not any(at for at, name in zip(participants.at, mesh.names or [None]) if name != "data"):
            write_files([], [], [], [])  # which leaves only the random state
        participants.tell()
        if accelerator.is_main_process and project.automatic_checkpoint_naming and project.total_limit is not None:
            _keep_newest(Path(folder), project.total_limit)
    project.iteration += 1
    return Path(folder)


def _keep_newest(latest: Path, count: int) -> None:
    others = [each for each in latest.parent.iterdir() if re.fullmatch(r"checkpoint_\d+", each.name) and each != latest]
    others.sort(key=lambda each: int(each.name.partition("_")[2]), reverse=True)
    for old in others[max(count - 1, 0) :]:
        shutil.rmtree(old)


@contextmanager
def loading_shards(accelerator: Any, strict: bool) -> Iterator[None]:
    """Around accelerate's `load_state`. The models that users' hooks leave are loaded here, and it does the rest."""

    def load_models(models: list[nn.Module], folder: str) -> None:
        for index, model in enumerate(models):
            ending = f"_{index}" if index else ""
            if os.path.exists(path := os.path.join(folder, f"model{ending}.safetensors")):
                load(model, path, strict=strict)
            else:
                state = read_mapped(os.path.join(folder, f"pytorch_model{ending}.bin"))
                model.load_state_dict(fit_weights(model, state), strict=strict)
        models.clear()

    with ExitStack() as hooks:
        hooks.enter_context(accelerator.register_load_state_pre_hook(load_models))
        for optimizer in map(compat.plain_optimizer, compat.prepared_by(accelerator).optimizers):
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(fit_optimizer_state))
        yield

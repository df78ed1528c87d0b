"""Every private or undocumented name of PopTorch that the package uses. Each was read in the source of 3.3 and 3.4."""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any


def tracing_executor() -> Any:
    """The `PoplarExecutor` whose trace this call is in, or None. PopTorch tells a trace nothing about it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        caller = frame.f_locals.get("self") if frame.f_globals.get("__package__") == "poptorch" else None
        if isinstance(caller, sys.modules["poptorch"].PoplarExecutor):
            return caller
    return None


def is_training() -> bool:
    """Whether the current trace is for `poptorch.trainingModel`. If in doubt it is, which also serves inference."""
    return bool(getattr(tracing_executor(), "_training", True))


def steps_per_call(options: Any) -> int:
    """How often one call runs the model on each replica."""
    return int(options.device_iterations * options.Training.gradient_accumulation)


def shares_inputs(options: Any) -> bool:
    """Whether `inputReplicaGrouping` is in force."""
    return bool(options.input_group_size > 1)


def uses_ipu_model(options: Any) -> bool:
    """Whether the IPUs are simulated."""
    by_variable = any(os.environ.get(name) == "1" for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))
    return by_variable or bool(options.exists("use_model") and options.use_model)


def upload_state_again(optimizer: Any) -> None:
    """Have the next `setOptimizer` write the host's copy of the optimizer's state to the device."""
    optimizer.ipu_state_is_dirty = True


def has_state_to_upload(optimizer: Any) -> bool:
    """Whether a `poptorch.optim` optimizer has loaded a state that the device does not have yet."""
    return bool(getattr(optimizer, "ipu_state_is_dirty", False))


def note_step(optimizer: Any) -> None:
    """Tell the optimizer's schedulers that it has stepped, which PopTorch does not. These two names are torch's."""
    optimizer._opt_called = True
    if hasattr(optimizer, "_step_count"):  # which older schedulers read
        optimizer._step_count += 1


def group_weight(executor: Any, name: str, kind: Any, sharers: int) -> None:
    """As the documented `replicaGrouping`, which reaches only the parameters of the top-level module."""
    executor.per_replica_params[name] = (kind, sharers, sys.modules["poptorch"].VariableRetrievalMode.OnePerGroup)

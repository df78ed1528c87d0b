"""A strict test double of Graphcore's `poptorch`: replicas are threads, and nothing is compiled.

It follows the sources of PopTorch and PopART 3.3 and 3.4, the less forgiving where they differ, and has never been
compared with a running SDK. Where the SDK would go wrong silently or unpredictably, the double either goes wrong in
the same way or raises. `executor.traffic`, `executor.memory` and `machine` are the only names that the SDK lacks.
"""

from . import enums, optim
from ._executor import PoplarExecutor, inferenceModel, machine, trainingModel
from ._ops import custom_op, identity_loss
from ._options import Options
from ._trace import Error, isRunningOnIpu
from .enums import CommGroupType, MeanReductionStrategy, OutputMode, ReductionType, VariableRetrievalMode

__all__ = [
    "CommGroupType",
    "Error",
    "MeanReductionStrategy",
    "Options",
    "OutputMode",
    "PoplarExecutor",
    "ReductionType",
    "VariableRetrievalMode",
    "custom_op",
    "enums",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "isRunningOnIpu",
    "machine",
    "optim",
    "trainingModel",
]


def ipuHardwareIsAvailable(num_ipus=1):
    return False

"""PopTorch's enumerations, with its values, less the members that the double does not model."""

from enum import IntEnum

CommGroupType = IntEnum("CommGroupType", {"All": 0, "Consecutive": 1, "Orthogonal": 2, "NoGrouping": 3})
MeanReductionStrategy = IntEnum("MeanReductionStrategy", {"Running": 0, "Post": 1})
OutputMode = IntEnum("OutputMode", {"Final": 0, "All": 2, "Default": 4})
ReductionType = IntEnum("ReductionType", {"Sum": 0, "Mean": 1, "NoReduction": 2})
VariableRetrievalMode = IntEnum("VariableRetrievalMode", {"OnePerGroup": 0, "AllReplicas": 2})

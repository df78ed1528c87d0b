"""`Options`: setters in camel case, values read back under PopTorch's own attribute names."""

import copy

from .enums import CommGroupType, MeanReductionStrategy, OutputMode, ReductionType


class _Settings:
    _frozen = False

    def _set(self, **values):
        if self._frozen:
            raise AttributeError("these Options are frozen, since a model was wrapped with them; clone() them")
        for name, value in values.items():
            assert isinstance(value, type(getattr(self, name, value))), f"wrong type for {name}: {value!r}"
        vars(self).update(values)
        return self


class _Training(_Settings):
    gradient_accumulation = 1
    accumulation_and_replication_reduction_type = ReductionType.Mean
    meanAccumulationAndReplicationReductionStrategy = MeanReductionStrategy.Post

    def gradientAccumulation(self, gradient_accumulation):
        return self._set(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type):
        if reduction_type is not ReductionType.Sum and reduction_type is not ReductionType.Mean:
            raise ValueError(f"the reduction must be Sum or Mean, not {reduction_type!r}")
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(self, mean_reduction_strategy):
        return self._set(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)


class Options(_Settings):
    replication_factor = input_group_size = device_iterations = 1
    input_cgt = CommGroupType.Consecutive
    broadcast_buffers = True
    output_mode = OutputMode.Default.value  # a plain int, so `is` never matches a member

    def __init__(self):
        self.Training = _Training()
        self.anchored_tensors = {}

    def replicationFactor(self, replication_factor):
        return self._set(replication_factor=replication_factor)

    def deviceIterations(self, device_iterations):
        return self._set(device_iterations=device_iterations)

    def broadcastBuffers(self, broadcast_buffers=True):
        return self._set(broadcast_buffers=broadcast_buffers)

    def exists(self, option):
        return hasattr(self, option)

    def useIpuModel(self, use_model):
        return self._set(use_model=use_model)

    def inputReplicaGrouping(self, input_group_size, input_group_type):
        if input_group_type == CommGroupType.NoGrouping:
            return self._set(input_group_size=1, input_cgt=CommGroupType.Consecutive)
        if input_group_type == CommGroupType.All:
            raise ValueError("inputs cannot be grouped by All")
        if self.replication_factor % input_group_size:
            raise ValueError(f"groups of {input_group_size} do not divide {self.replication_factor} replicas")
        return self._set(input_group_size=input_group_size, input_cgt=input_group_type)

    def outputMode(self, output_mode, output_return_period=None):
        assert isinstance(output_mode, OutputMode)
        return self._set(output_mode=output_mode.value)

    def defaultOutputMode(self):
        return self.output_mode == OutputMode.Default

    def anchorTensor(self, short_name, long_name, output_mode=None, output_return_period=1):
        """Unlike the other setters, this one returns None."""
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, 1]

    def clone(self):
        return copy.deepcopy(self)._freeze(False)

    def _freeze(self, frozen=True):
        self._frozen = self.Training._frozen = frozen
        return self

"""A norm over the queries or keys of all heads together, as OLMo 2 has, on a replica's share of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...collectives.cuts import WIDER
from ...collectives.functions import apply
from ...collectives.pairs import ALL_REDUCE, FAN_OUT
from ...layout.mesh import Mesh
from ...layout.parameter_spec import ParameterSpec
from ...nn.forwards import wrap_forward
from ...nn.layers import in_units
from ...parameters.edits import override
from ...parameters.shards import own_shard, set_shard, shard_of


@dataclass(frozen=True)
class WideNorm:
    """Splits one of transformers' RMS norms as the column layer before it is. The replicas sum one number a token."""

    unit: int

    def __call__(self, module: Any, mesh: Mesh) -> nn.Module:
        width = len(module.weight)
        spec = ParameterSpec(mesh, (width,), 0, in_units(width, mesh.size(), self.unit))
        set_shard(module, "weight", shard_of(module.weight, "weight", spec), spec)
        override(module, "shares", spec.split)
        wrap_forward(module, _normalise, mesh, width)
        return module  # type: ignore[no-any-return]


def _normalise(module: Any, mesh: Mesh, width: int, /, hidden_states: Tensor) -> Tensor:
    x = hidden_states.to(WIDER.get(hidden_states.dtype, hidden_states.dtype))
    squares = apply(FAN_OUT, apply(ALL_REDUCE, (x * x).sum(-1, keepdim=True), mesh), mesh)
    normalised = x * torch.rsqrt(squares / width + module.variance_epsilon)
    return torch.mul(own_shard(module, "weight"), normalised).to(hidden_states.dtype)

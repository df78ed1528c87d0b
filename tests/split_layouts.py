"""A matrix as a split parameter, in every kind of layout over three replicas."""

import torch
from torch import nn

import poptorch_shard as ps
from poptorch_shard.layout.parameter_spec import ParameterSpec
from poptorch_shard.parameters.shards import shard_of

SHAPE = (7, 4)
# The split dim, each section's sizes, and whether the shard is stored transposed.
LAYOUTS = {
    "uneven rows": (0, [(3, 2, 2)], False),
    "columns, one empty": (1, [(2, 2, 0)], False),
    "fused": (0, [(2, 1, 1), (1, 0, 2)], False),
    "transposed and fused": (1, [(1, 1, 0), (0, 1, 1)], True),
    "transposed rows, first empty": (0, [(0, 3, 4)], True),
}


def values(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape or SHAPE, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def split(dense, layout):
    """With no layout, the dense parameter."""
    parameter = nn.Parameter(dense.clone(), dense.is_floating_point() or dense.is_complex())
    if layout is None:
        return parameter
    return shard_of(parameter, "weight", ParameterSpec(ps.Mesh([0, 1, 2]), dense.shape, *LAYOUTS[layout]))


def plain(result):
    """With every tensor dense, and outside the graph."""
    if isinstance(result, (list, tuple)):
        return [plain(each) for each in result]
    if isinstance(result, ps.SplitTensor):
        return result.detach().full_tensor()
    return result.detach().clone() if isinstance(result, torch.Tensor) else result

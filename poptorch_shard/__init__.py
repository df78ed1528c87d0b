"""Tensor parallelism for PyTorch and PopTorch: one model source for IPUs, GPUs, CPU processes and tests."""

from . import collectives, hf, nn, sharded, testing
from .checkpoint.files import full_state_dict, save
from .checkpoint.meta import materialize
from .collectives.errors import ReplicaLostError, ReplicaMismatchError, ReplicaTimeoutError, ShardError
from .collectives.launch.pool import ReplicaPool, run_replicas
from .hf.loading import load
from .ipu.distances import distance_matrix
from .layout.mesh import Mesh
from .layout.placements import Partial, Replicate, Shard
from .layout.spec import ShardSpec, TensorMeta, compute_sharding_shapes_from_chunking_global_shape
from .parameters.fully_shard import fully_shard
from .parameters.split import SplitTensor, to_local
from .parameters.state_dicts import load_local_state_dict
from .plans.describe import describe
from .plans.find import find_plan
from .plans.parallelize import parallelize
from .proxy import autograd_proxy
from .steps import inference_model, training_model
from .tensor.scatter import shard_tensor
from .tensor.shard_tensor import ShardTensor
from .tensor.visualize import visualize
from .training.gradients import clip_grad_norm_, reduce_gradients

__version__ = "0.3.0"

__all__ = [
    "Mesh",
    "Partial",
    "ReplicaLostError",
    "ReplicaMismatchError",
    "ReplicaPool",
    "ReplicaTimeoutError",
    "Replicate",
    "Shard",
    "ShardError",
    "ShardSpec",
    "ShardTensor",
    "SplitTensor",
    "TensorMeta",
    "autograd_proxy",
    "clip_grad_norm_",
    "collectives",
    "compute_sharding_shapes_from_chunking_global_shape",
    "describe",
    "distance_matrix",
    "find_plan",
    "full_state_dict",
    "fully_shard",
    "hf",
    "inference_model",
    "load",
    "load_local_state_dict",
    "materialize",
    "nn",
    "parallelize",
    "reduce_gradients",
    "run_replicas",
    "save",
    "shard_tensor",
    "sharded",
    "testing",
    "to_local",
    "training_model",
    "visualize",
]

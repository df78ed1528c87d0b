"""`ShardTensor` and its operations. `poptorch_shard` exports the public names."""

from ..compat import einops as einops
from . import rules as rules

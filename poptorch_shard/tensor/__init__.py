"""`ShardTensor` and its operations. `poptorch_shard` exports the public names."""

from . import rules as rules

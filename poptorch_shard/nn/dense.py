"""Which dense layers a sharded one can stand in for."""

from __future__ import annotations

from torch import nn

from ..collectives.compat import hooks_of, own_parameters
from ..collectives.errors import ShardTypeError


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` computes just what `kind` does."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def features(module: nn.Module) -> tuple[int, int, bool]:
    """A linear layer's input and output features, and whether its weight is `(in, out)`, as a Conv1D's is."""
    transposed = any(kind.__name__ == "Conv1D" and is_plain(module, kind) for kind in type(module).__mro__)
    if not transposed and not is_plain(module, nn.Linear):
        raise ShardTypeError(
            f"a {type(module).__name__} is no nn.Linear or Conv1D, or has its own forward; "
            "match the layers inside it, or give it a function of (module, mesh)"
        )
    rows, columns = _weight(module).shape
    return (rows, columns, True) if transposed else (columns, rows, False)


def can_split(embedding: nn.Embedding) -> bool:
    """Whether `VocabParallelEmbedding` computes the same as `embedding`."""
    plain = is_plain(embedding, nn.Embedding)
    return plain and not (embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse)


def check_embedding(module: nn.Embedding, carrying_hooks: bool) -> None:
    """Raise unless `VocabParallelEmbedding` can stand in for `module`."""
    if not can_split(module):
        raise ShardTypeError(
            f"this {type(module).__name__} has its own forward, max_norm, scale_grad_by_freq or sparse "
            "gradients, which a split embedding lacks; leave it out of the plan"
        )
    _weight(module, carrying_hooks)


def _weight(module: nn.Module, carrying_hooks: bool = False) -> nn.Parameter:
    weight = own_parameters(module).get("weight")
    if weight is None:
        raise ShardTypeError(f"this {type(module).__name__} is pruned or parametrized; make that permanent first")
    kinds = ["forward_pre", "backward", *["forward"] * (not carrying_hooks)]
    if any(hooks_of(module, kind) for kind in kinds) or "forward" in module.__dict__:
        raise ShardTypeError(
            f"this {type(module).__name__} has hooks, which its sharded form would lose; add them after ps.parallelize"
        )
    return weight

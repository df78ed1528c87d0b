"""Random numbers on an IPU tensor axis. PopTorch gives every replica its own, so replicated tensors would drift."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from ..collectives.errors import ShardValueError

_ALWAYS = (
    "rand randn randint randperm rand_like randn_like randint_like random uniform normal log_normal bernoulli "
    "multinomial poisson exponential cauchy geometric gumbel_softmax"
)
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
# torch's functions that draw, with the name and position of each argument that must be nonzero for that.
# The tag that newer versions give their operators is missing from several in torch 2.0.
_DRAWS: dict[str, dict[str, int]] = {
    **{name: {} for name in _ALWAYS.split()},
    **{name: {"p": 1, "training": 2} for name in _DROPOUTS.split()},
    **{name: {"dropout": 5, "train": 6} for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    "rrelu": {"training": 3},
    "scaled_dot_product_attention": {"dropout_p": 4},
    "multi_head_attention_forward": {"dropout_p": 10, "training": 13},
}


class NoDraws(TorchFunctionMode):
    """Refuses every function that draws random numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").rstrip("_")
        may_draw = name in _DRAWS and str(kwargs.get("device")) != "cpu"  # what the host draws is a constant
        if may_draw and all(args[i] if i < len(args) else kwargs.get(key) for key, i in _DRAWS[name].items()):
            raise ShardValueError(
                f"the model calls {func.__name__}, whose random numbers are not supported on an IPU tensor axis: "
                "PopTorch gives every replica its own, so replicated tensors would drift. Set dropout to 0, or draw "
                "the numbers on the host and pass them as an argument"
            )
        return func(*args, **kwargs)

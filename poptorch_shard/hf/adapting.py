"""Gives a model its adapter while it is being loaded, before it has values and before it is sharded."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.meta import allocated
from ..checkpoint.participants import Participants
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..parameters.adapters import is_peft
from ..parameters.edits import replace_tensors
from ..parameters.record import named_tensors
from ..plans.adapted import check_initialiser, check_method
from ..plans.wrappers import bare
from .adapter_files import CONFIG, DEFAULT
from .folder import Listing


def config_of(adapter: Any) -> Any:
    """Our own copy of the config that `adapter` is, or that its `Listing` holds. A saved adapter is to train on."""
    try:
        import peft
    except ImportError as error:
        raise ShardError(f"adapter= needs peft ({error}); pip install peft") from error
    if isinstance(adapter, Listing):
        try:
            config = peft.PeftConfig.from_peft_type(**copy.deepcopy({**adapter.contents, "inference_mode": False}))
        except (KeyError, TypeError, ValueError) as error:
            raise ShardValueError(f"peft cannot read its adapter's {CONFIG} ({error!r}); upgrade peft") from error
    elif isinstance(adapter, peft.PeftConfig):
        config = copy.deepcopy(adapter)
    else:
        raise ShardTypeError(f"adapter must be a peft.LoraConfig, or a saved adapter's folder, got {adapter!r:.80}")
    check_method(DEFAULT, config)
    check_initialiser(config)
    return config


class _Blank(nn.Parameter):
    """A CPU parameter that takes no memory, nor do its copies. peft would move an adapter for a meta one to meta."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), _blank(self))


def _blank(like: Tensor) -> _Blank:
    return _Blank(torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape), like.requires_grad)


def with_adapter(model: Any, config: Any) -> nn.Module:
    """peft's model around a meta `model`. The adapter has the values that peft draws for a dense one."""
    import peft

    metas: dict[Tensor, Tensor] = {
        _blank(parameter): parameter for parameter in model.parameters() if parameter.is_meta
    }
    replace_tensors(model, {parameter: blank for blank, parameter in metas.items()})
    config.base_model_name_or_path = None  # peft sets it, and warns if it was another
    wrapper: nn.Module = peft.get_peft_model(model, config)
    for blank in [each for each in wrapper.parameters() if isinstance(each, _Blank)]:
        parameter = metas.setdefault(blank, nn.Parameter(torch.empty(blank.shape, dtype=blank.dtype, device="meta")))
        parameter.requires_grad_(blank.requires_grad)
    replace_tensors(wrapper, metas)
    return wrapper


@torch.no_grad()
def fill_copies(wrapper: nn.Module) -> None:
    """Give the copies of `modules_to_save` their originals' values, now that those have some."""
    with allocated(Participants(wrapper, "cannot fill the adapter"), wrapper):
        for holder in (module for module in wrapper.modules() if is_peft(module, "copies")):
            originals = named_tensors(bare(holder))
            for name, tensor in named_tensors(bare(holder.get_submodule(f"modules_to_save.{DEFAULT}"))).items():
                tensor.copy_(originals[name])

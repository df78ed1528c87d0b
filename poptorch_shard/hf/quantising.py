"""`quantization_config`: transformers chooses the weights, and torchao or bitsandbytes quantises each as it is read."""

from __future__ import annotations

import copy
import ctypes
import sys
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..checkpoint.format.container import box_of
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..compat import transformers as compat
from ..compat.bitsandbytes import FourBit
from ..compat.torchao import Int8
from ..layout.mesh import Mesh, torch_device
from ..layout.parameter_spec import holds_every_shard
from ..parameters.edits import around_calls, override, replace_tensors
from ..parameters.quantised import Matrix, Parts, QuantisedTensor, Scheme, dequantised
from ..parameters.split import SplitTensor, to_local, with_shard
from ..plans.transformers.pretrained import is_pretrained
from .deferred import Deferred, values_in
from .keys import state_tensors

# transformers hands these to torchao, which leaves them as they are.
_PASSED_OVER = (nn.Embedding, nn.modules.linear.NonDynamicallyQuantizableLinear)
_SUPPORTED = "use BitsAndBytesConfig(load_in_4bit=True) or TorchAoConfig(Int8WeightOnlyConfig())"


class Quantising:
    """One load's quantisation: `choose` before the model is sharded, `read` after that, and `mark` at the end."""

    def __init__(self, config: Any, mesh: Mesh) -> None:
        from transformers.quantizers.auto import AutoHfQuantizer

        self._scheme, self._quantise = _scheme_for(config)
        if holds_every_shard(mesh):
            raise ShardValueError("neither torchao nor bitsandbytes runs on an IPU; leave out quantization_config")
        self._device = torch_device(mesh) or torch.device("cpu")
        self._quantizer: Any = AutoHfQuantizer.from_config(copy.deepcopy(config), pre_quantized=False)
        try:
            self._quantizer.validate_environment(device_map=None)
        except ImportError as error:
            raise ShardError(f"this quantization_config lacks its library: {error}") from error
        self._is_conv1d: dict[str, bool] = {}  # for each weight to quantise

    def choose(self, model: Any) -> None:
        """Note the weights of a dense meta model that transformers would quantise."""
        from transformers.pytorch_utils import Conv1D

        self._quantizer.preprocess_model(converted := copy.deepcopy(model), device_map=None)
        for name, _ in converted.named_parameters(remove_duplicate=False):
            if self._quantizer.param_needs_quantization(converted, name):
                layer = model.get_submodule(name.rpartition(".")[0])
                if not isinstance(layer, _PASSED_OVER):
                    self._is_conv1d[name] = isinstance(layer, Conv1D)

    def read(self, model: nn.Module, found: dict[str, Deferred]) -> Iterator[int]:
        """Take the chosen weights out of `found`, and put this replica's quantised shares in the sharded model."""
        targets, shares = state_tensors(model), {}
        for name, is_conv1d in self._is_conv1d.items():
            if name in found and found[name].meta.shape == targets[name].shape:
                shares[targets[name]] = self._share(name, found.pop(name), targets[name], is_conv1d)
                _return_freed_memory()
                yield 0
        _put_in(model, shares)

    def _share(self, name: str, stored: Deferred, target: Tensor, is_conv1d: bool) -> Tensor:
        """The whole weight is quantised and then cut, since its scales may depend on all of it."""
        weight = values_in(stored, box_of(stored.meta.shape)).to(self._device)
        weight = weight.T.contiguous() if is_conv1d else weight
        matrix = Matrix(name, self._scheme, self._quantise(weight), tuple(weight.shape), weight.dtype)
        is_transposed = is_conv1d
        if isinstance(target, SplitTensor):
            split = target.spec.split
            spans = [torch.arange(start, start + size) for start, size in split.spans(target.spec.mesh.rank)]
            matrix = matrix.cut(split.dim ^ is_conv1d, torch.cat(spans).to(self._device))
            is_transposed ^= target.spec.transposed
        return QuantisedTensor.of(matrix).T if is_transposed else QuantisedTensor.of(matrix)

    def mark(self, model: Any) -> None:
        """Give the model the attributes by which peft and trainers know a quantised one, and its `dequantize`."""
        model.is_quantized, model.quantization_method = True, self._quantizer.quantization_config.quant_method
        model.hf_quantizer = self._quantizer
        self._quantizer.postprocess_model(model)
        if isinstance(self._scheme, FourBit):
            for module in filter(is_pretrained, model.modules()):  # peft runs no hooks of the outermost
                around_calls(module, before=self._scheme.note_mode)
            override(model, "get_memory_footprint", partial(_four_bit_footprint, model))
        override(model, "dequantize", partial(_dequantize, model))


def _scheme_for(config: Any) -> tuple[Scheme, Callable[[Tensor], Parts]]:
    """How the config's weights are stored, and the function that quantises one."""
    from transformers import BitsAndBytesConfig, TorchAoConfig

    if isinstance(config, BitsAndBytesConfig):
        if not config.load_in_4bit:
            raise ShardValueError(f"of bitsandbytes' formats, only those of 4 bits can be sharded; {_SUPPORTED}")
        scheme = FourBit(config.bnb_4bit_quant_type, config.bnb_4bit_compute_dtype)
        return scheme, partial(scheme.quantise, nested=config.bnb_4bit_use_double_quant)
    if not isinstance(config, TorchAoConfig):
        raise ShardTypeError(f"a {type(config).__name__} is no quantization_config that can be sharded; {_SUPPORTED}")
    from torchao.quantization import Int8WeightOnlyConfig  # type: ignore[import-untyped, unused-ignore]

    if type(config.quant_type) is not Int8WeightOnlyConfig:
        raise ShardValueError(f"torchao's {type(config.quant_type).__name__} cannot be sharded; {_SUPPORTED}")
    if config.untie_embedding_weights:
        raise ShardValueError("a sharded load keeps the model's ties; leave out untie_embedding_weights")
    return Int8(), partial(Int8.quantise, config=config.quant_type)


def _return_freed_memory() -> None:
    """glibc keeps the quantiser's freed copies between the shares, which can cost more than quantising saves."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _put_in(model: nn.Module, shares: Mapping[Tensor, Tensor]) -> None:
    """Replace each of these parameters with a frozen one that is split alike, and holds the given share."""
    new: dict[Tensor, Tensor] = {}
    for old, share in shares.items():
        new[old] = nn.Parameter(with_shard(old, share), requires_grad=False)
        compat.mark_loaded(new[old])
    replace_tensors(model, new)


def _four_bit_footprint(model: Any, return_buffers: bool = True) -> int:
    """That of the dense quantised model. transformers goes by the dtype, and a quantised weight's is a float."""
    quantised = [x for x in model.parameters() if isinstance(to_local(x.detach()), QuantisedTensor)]
    saved = sum(x.numel() * x.element_size() - (x.numel() + 1) // 2 for x in quantised)
    return int(type(model).get_memory_footprint(model, return_buffers)) - saved


def _dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Stands in for transformers' `dequantize`. Each replica turns its own shares into frozen floats."""
    shares = {x: to_local(x.detach()) for x in model.parameters()}
    quantised = {x: share for x, share in shares.items() if isinstance(share, QuantisedTensor)}
    _put_in(model, {x: dequantised(share).to(dtype or x.dtype) for x, share in quantised.items()})
    compat.unmark_quantised(model)
    del model.dequantize
    return model

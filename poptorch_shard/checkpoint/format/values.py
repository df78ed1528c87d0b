"""Python values as JSON, without pickling. Every JSON object stands for one value that JSON lacks:

(1, {2: b"3"})   <->   {"tuple": [1, {"dict": [[2, {"bytes": "Mw=="}]]}]}
"""

from __future__ import annotations

import base64
import io
from collections import Counter, OrderedDict, deque
from typing import Any, Callable

import numpy
import torch
from torch import Tensor

from ...collectives.cuts import dtype_name
from ...collectives.errors import ShardTypeError

_PLAIN = (type(None), bool, int, float, str)


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} is no dtype")
    return dtype


# By tag: the type, its form in simpler values, and the way back.
_KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "deque": (deque, lambda value: [list(value), value.maxlen], lambda form: deque(*form)),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda form: range(*form)),
    "dict": (dict, _pairs, dict),
    "OrderedDict": (OrderedDict, _pairs, OrderedDict),
    "Counter": (Counter, _pairs, lambda form: Counter(dict(form))),
    "complex": (complex, lambda value: [value.real, value.imag], lambda form: complex(*form)),
    "bytes": (bytes, _text, base64.b64decode),
    "bytearray": (bytearray, _text, lambda form: bytearray(base64.b64decode(form))),
    "BytesIO": (io.BytesIO, lambda value: value.getvalue(), io.BytesIO),
    "Size": (torch.Size, list, torch.Size),
    "dtype": (torch.dtype, dtype_name, _dtype),
    "device": (torch.device, str, torch.device),
    "ndarray": (
        numpy.ndarray,
        lambda value: [value.tobytes(), value.dtype.str, list(value.shape)],
        lambda form: numpy.frombuffer(form[0], form[1]).reshape(form[2]).copy(),
    ),
}
_TAGS = {kind: tag for tag, (kind, _, _) in _KINDS.items()}


def encode(value: Any, what: str, store: Callable[[Tensor], str] | None = None) -> Any:
    """`value` as JSON. `store` keeps a tensor and gives its name; without it, a tensor must have one element."""
    if isinstance(value, Tensor):
        if store is not None:
            return {"stored": store(value)}
        if value.numel() == 1:
            return {"tensor": value.tolist(), "dtype": dtype_name(value.dtype)}
    if isinstance(value, numpy.generic):  # as schedulers leave
        value = value.item()
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list):
        return [encode(item, what, store) for item in value]
    tag = _TAGS.get(type(value))
    if tag is None or (tag == "ndarray" and value.dtype.kind in "OV"):
        raise ShardTypeError(
            f"{what} holds a {type(value).__name__}, and nothing is pickled; turn it into numbers, strings, lists "
            "and dicts"
        )
    return {tag: encode(_KINDS[tag][1](value), what, store)}


def decode(value: Any, fetch: Callable[[str], Tensor]) -> Any:
    """The reverse of `encode`. `fetch` gives a stored tensor."""
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return torch.tensor(value["tensor"], dtype=_dtype(value["dtype"]), device="cpu")
    ((tag, form),) = value.items()
    return fetch(form) if tag == "stored" else _KINDS[tag][2](decode(form, fetch))


def as_extra(value: Any, path: str = "extra") -> Any:
    """`value` as `load` returns it: JSON, so with lists for tuples, but with any keys, `Counter`s and scalars."""
    if isinstance(value, dict):
        items = {key: as_extra(item, f"{path}[{key!r}]") for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, (list, tuple)):
        return [as_extra(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, (*_PLAIN, numpy.generic)) or (isinstance(value, Tensor) and not value.ndim):
        return value
    raise ShardTypeError(
        f"extra must hold JSON values, but {path} is a {type(value).__name__}; try its tolist(), or save weights as a "
        "model of their own"
    )


def is_json(value: Any) -> bool:
    """Whether JSON itself gives `value` back."""
    if type(value) is dict:
        return all(isinstance(key, str) and is_json(item) for key, item in value.items())
    return all(map(is_json, value)) if type(value) is list else isinstance(value, _PLAIN)

"""Tensors whose values do not lie at their address, or that have none."""

import contextlib
from functools import partial

import pytest
import torch
from harness import CPU_BACKENDS, run, total
from test_out import CALLS
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import poptorch_shard as ps


class Wrapper(torch.Tensor):
    """Like a slice of what torch's functional collectives return. Its address is its offset, which is not 0."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), 2, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda x: x.inner if isinstance(x, cls) else x, (args, kwargs or {}))
        return op(*args, **kwargs)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("width", [5, 50_001])
def test_a_subclass_that_wraps_its_values(backend, width):
    def body(group):
        xs = torch.randn(3, 3, width, generator=torch.Generator().manual_seed(0))
        for function, options, dense in CALLS:
            call = partial(function, **options)
            x, expected = xs[group.rank], dense(xs, group.rank)
            for given in (x, x, Wrapper(x), Wrapper(x) if group.rank == 1 else x):
                assert_close(call(given, group), expected)
                assert_close(call(given, group, out=torch.empty_like(expected)), expected)
                call(given, group, out=Wrapper(inner := torch.empty_like(expected)))
                assert_close(inner, expected)

    run(body, 3, backend=backend)


@pytest.mark.parametrize("backend", ["simulator", "shm"])
@pytest.mark.parametrize("kind", ["meta", "fake", "real under the fake mode"])
def test_tensors_without_values_give_a_shape_on_all_replicas_or_an_error(backend, kind):
    def body(group):
        real = torch.ones(3, 5)

        @contextlib.contextmanager
        def valueless():
            with contextlib.nullcontext() if kind == "meta" else FakeTensorMode(allow_non_fake_inputs=True):
                yield real.to("meta") if kind == "meta" else torch.ones(3, 5) if kind == "fake" else real

        for function, options, dense in CALLS:
            call = partial(function, **options)
            for _ in range(3):  # so that it has a shortcut
                call(real, group)
            with valueless() as x:
                result = call(x, group)
            assert result.shape == dense(torch.ones(3, 3, 5), 0).shape
            assert result.is_meta if kind == "meta" else type(result).__name__ == "FakeTensor"
            mine = valueless() if group.rank == 1 else contextlib.nullcontext(real)
            with pytest.raises(ps.ReplicaMismatchError, match=r"replica 1: .*without values"), mine as x:
                call(x, group)
            assert total(group) == 3

    run(body, 3, backend=backend)

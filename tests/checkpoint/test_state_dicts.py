"""Each replica's own `state_dict()`, which users save with `torch.save`, opens in every later release."""

import pytest
import torch
from harness import FIXTURES, run
from torch.testing import assert_close
from toy_model import batch, build, plan

import poptorch_shard as ps


def sharded(seed):
    return ps.parallelize(build(seed), ps.Mesh([0, 1, 2]), plan())


def test_keys_and_local_shapes():
    def expected(words, features):
        return {
            "embed.weight": (words, 6),
            "attention.q.weight": (4, 6),
            "attention.q.bias": (4,),
            "attention.k.weight": (4, 6),
            "attention.k.bias": (4,),
            "attention.v.weight": (4, 6),
            "attention.v.bias": (4,),
            "attention.o.weight": (6, 4),
            "attention.o.bias": (6,),
            "norm.weight": (6,),
            "norm.bias": (6,),
            "mlp.0.weight": (features, 6),
            "mlp.0.bias": (features,),
            "mlp.3.weight": (6, features),
            "mlp.3.bias": (6,),
            "head.weight": (words, 6),
        }

    shapes = run(lambda _: {name: tuple(value.shape) for name, value in sharded(0).state_dict().items()}, 3)
    assert shapes == [expected(4, 3), expected(4, 2), expected(3, 2)]
    assert list(shapes[0]) == list(build().state_dict())


@pytest.mark.parametrize("release", ["0.1.0"])
def test_each_replica_loads_what_it_saved_in_a_release(release):
    """The files are `torch.save(model.state_dict())` of the toy model, dense and on 3 replicas. Never rewrite one."""

    def loaded(model, name):
        model.load_state_dict(torch.load(FIXTURES / f"state-dicts-{release}" / f"{name}.pt", weights_only=True))
        return model

    def body(group):
        model = loaded(sharded(seed=5), f"replica-{group.rank}")
        return model(*batch(0)), ps.full_state_dict(model)

    dense = loaded(build(seed=6), "dense")
    for outputs, state in run(body, 3):
        assert_close(outputs, dense(*batch(0)), rtol=1e-12, atol=1e-12)
        assert_close(state, dense.state_dict(), rtol=0, atol=0)

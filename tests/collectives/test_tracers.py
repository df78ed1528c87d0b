"""Tools that record torch's ops would miss a transfer, so they are refused."""

import pytest
import torch
from harness import CPU_BACKENDS, run
from torch.fx.experimental.proxy_tensor import make_fx

import poptorch_shard as ps
from poptorch_shard import collectives as C


class Sum(torch.nn.Module):
    def forward(self, x):
        return C.all_reduce_cross_replica_sum(x, 3) * 2


TOOLS = {
    "vmap": lambda x: torch.vmap(Sum())(x[None]),
    "functionalize": lambda x: torch.func.functionalize(Sum())(x),
    "jit.trace": lambda x: torch.jit.trace(Sum(), x),
    "make_fx": lambda x: make_fx(Sum())(x),
    "early make_fx": lambda x: make_fx(Sum(), pre_dispatch=True)(x),
    "export": lambda x: torch.export.export(Sum(), (x,), strict=False),
}


@pytest.mark.parametrize(
    ("tool", "backend"),
    [(tool, backend) for tool in list(TOOLS)[:-2] for backend in CPU_BACKENDS]
    + [pytest.param(tool, "shm", marks=pytest.mark.slow) for tool in list(TOOLS)[-2:]],  # not thread-safe
)
def test_a_tracer_is_refused_and_the_group_stays_usable(tool, backend):
    if tool in ("export", "early make_fx") and torch.__version__ < "2.4":
        pytest.skip("needs a newer torch")

    def body(group):
        x, sums = torch.full((5,), group.rank + 1.0), []
        for _ in range(4):  # a call that repeats takes another path
            with pytest.raises(ps.ShardError, match="cannot follow the all_reduce between 3 replicas; use torch.comp"):
                TOOLS[tool](x)
            sums.append(Sum()(x)[0].item())
        return sums

    assert run(body, 3, backend=backend) == [[12] * 4] * 3

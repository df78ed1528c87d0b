"""What a torch between the oldest and the pinned one does differently."""

import pytest
import torch
from harness import run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE


@pytest.mark.skipif(CAN_COMPILE, reason="test_compile.py covers this torch")
def test_a_compiled_llama_gives_the_dense_loss_and_update():
    from hf_models import IDS, tiny  # which skips without transformers

    dense, ids = tiny("llama"), IDS.clone()

    def body(_, model):
        ps.parallelize(model, mesh := ps.Mesh([0, 1, 2]))
        compiled, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters(), lr=0.1)
        return ps.training_model(compiled, optimizer, mesh)(ids, labels=ids), ps.full_state_dict(model)

    results = run(body, 3, dense, backend="shm")  # `kernels` keeps a global that threads would share
    (loss := dense(ids, labels=ids).loss).backward()
    torch.optim.SGD(dense.parameters(), lr=0.1).step()
    assert_close(results, [(loss, dense.state_dict())] * 3)


@pytest.mark.skipif(not torch.__version__.startswith("2.10."), reason="only 2.10 is known to skip a subclass's rules")
def test_fully_shard_beside_a_tensor_axis_is_refused():
    def body(_):
        mesh = ps.Mesh.from_shape((1, 2), ("data", "tensor"))
        model = ps.parallelize(
            torch.nn.Sequential(torch.nn.Linear(4, 6)), mesh, {"0": ps.nn.Column(gather_output=True)}
        )
        with pytest.raises(ps.ShardError, match="shard of 0.weight for the whole; use torch 2.13"):
            ps.fully_shard(model, mesh)

    run(body, 2, backend="gloo")

"""A training step of the Llama of `models.py` under torch's own FSDP2 and DDP, on the back end "shm" and on gloo.

Nothing else differs: the model is not sharded by this library, and uses torch's own kernels.
"""

from __future__ import annotations

import argparse
import copy
from functools import partial
from typing import Any, Callable

import torch
import torch.distributed as dist
import transformers
from common import Contender, Results, launch, parse, race
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm

import poptorch_shard as ps

VOCABULARY, ROWS, LENGTH = 8000, 2, 128  # rows for each replica


def llama() -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=768, intermediate_size=2048, num_hidden_layers=4, num_attention_heads=12
    )
    return transformers.LlamaForCausalLM(config)


def with_fsdp(model: Any, group: dist.ProcessGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def with_ddp(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


WRAPPERS = {"FSDP2 step": with_fsdp, "DDP step": with_ddp}


def trainer(model: nn.Module, ids: Tensor) -> Callable[[], list[Tensor]]:
    """A step of AdamW, which returns the gradients."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    return step


def check(expected: list[Tensor], gradients: list[Any]) -> None:
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients]
    torch.testing.assert_close(whole, expected)


def measure(world: ps.collectives.Group, options: argparse.Namespace) -> Results:
    model, groups = llama(), {"ours": dist.new_group(backend="shm"), "gloo": dist.new_group(backend="gloo")}
    ids = torch.randint(VOCABULARY, (world.size * ROWS, LENGTH))
    matches_dense = partial(check, trainer(copy.deepcopy(model), ids)())
    own, results = ids.split(ROWS)[world.rank], {}
    for work in tqdm([work for work in WRAPPERS if options.only in work], "fsdp", disable=world.rank > 0, leave=False):
        contenders = {
            name: Contender(trainer(WRAPPERS[work](copy.deepcopy(model), group), own), matches_dense)
            for name, group in groups.items()
        }
        results[work] = race(contenders, options.rounds)
    return results


if __name__ == "__main__":
    launch(measure, parse(__doc__))

"""How all-reduce grows with ten times the elements, and with more replicas than a small host has cores."""

from __future__ import annotations

import argparse
from functools import partial

import torch
import torch.distributed as dist
from common import Contender, Results, parse, race, report, size_name
from tqdm import tqdm

import poptorch_shard as ps


def measure(group: ps.collectives.Group, options: argparse.Namespace) -> Results:
    results = {}
    for count in tqdm([10**3, 10**4, 10**5, 10**6, 10**7], "scaling", disable=group.rank > 0, leave=False):
        xs = torch.randn(group.size, count)
        x, in_place, check = xs[group.rank], xs[group.rank].clone(), partial(torch.testing.assert_close, xs.sum(0))
        contenders = {
            "ours": Contender(partial(ps.collectives.all_reduce_cross_replica_sum, x, group), check),
            "gloo": Contender(lambda y=in_place: dist.all_reduce(y) or y, check),
        }
        results[f"{group.size} replicas, {size_name(4 * count)}"] = race(contenders, options.rounds)
    return results


if __name__ == "__main__":
    arguments = parse(__doc__)
    runs = [ps.run_replicas(measure, replicas, arguments, backend="shm")[0] for replicas in (2, 4)]
    report({**runs[0], **runs[1]}, arguments)

"""`python -m poptorch_shard`: which back ends work on this machine, each with a short self-check."""

from __future__ import annotations

import argparse
import importlib
import platform
import sys
from importlib import metadata

import torch
from torch import nn

from . import Mesh, __version__, inference_model, parallelize, run_replicas
from .collectives.launch.pool import why_unusable
from .nn import Column, Row
from .nn.styles import Style
from .testing import assert_matches_dense

_PLAN: dict[str, Style] = {"0": Column(), "2": Row()}


def _model() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))


class _Unusable(Exception):
    pass


def _check_replicas(backend: str) -> str:
    replicas = min(2, max(1, torch.cuda.device_count())) if backend == "nccl" else 2
    problem = "it needs Linux" if backend == "shm" and sys.platform != "linux" else why_unusable(backend, replicas)
    if problem is None and backend == "shm" and run_replicas(lambda g: g.backend, 2, backend="shm")[0] != "shm":
        problem = "shared memory could not be set up; see the warning above"
    if problem is not None:
        raise _Unusable(problem)
    assert_matches_dense(_model, torch.randn(3, 4), replicas, _PLAN, backend=backend)
    return f"values and gradients match the dense model on {replicas} replica(s)"


def _check_ipu(_: str) -> str:
    try:
        poptorch = importlib.import_module("poptorch")
    except (ImportError, AssertionError) as error:  # the latter for the wrong torch version
        raise _Unusable(f"cannot import poptorch ({error}); enable a Poplar SDK") from error
    options, hardware = poptorch.Options(), poptorch.ipuHardwareIsAvailable(2)
    options.useIpuModel(not hardware)
    model, mesh, x = _model(), Mesh([0, 1], device_type="ipu"), torch.randn(3, 4)
    expected = model(x)
    torch.testing.assert_close(inference_model(parallelize(model, mesh, _PLAN), mesh, options=options)(x), expected)
    return f"values match the dense model on 2 {'IPUs' if hardware else 'replicas of the IPU Model'}"


def main() -> int:
    """Print the report. The status is 1 if a back end that should work fails its check."""
    argparse.ArgumentParser(prog="python -m poptorch_shard", description=__doc__).parse_args()
    print(f"poptorch_shard {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    others = [f"{name} {metadata.version(name)}" for name in ("einops", "cloudpickle")]
    print(f"torch {torch.__version__} with {torch.cuda.device_count()} GPU(s), {', '.join(others)}\n")
    failed = False
    for backend in ("simulator", "shm", "gloo", "nccl", "ipu"):
        try:
            verdict = f"ok        {(_check_ipu if backend == 'ipu' else _check_replicas)(backend)}"
        except _Unusable as reason:
            verdict = f"unusable  {reason}"
        except Exception as error:
            failed, verdict = True, f"FAILED    {type(error).__name__}: {error}"
        print(f"{backend:<10} {verdict}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

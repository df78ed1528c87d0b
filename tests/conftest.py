import configparser
import contextlib
import functools
import gc
import importlib.metadata
import inspect
import os
import re
import sys

import pytest
import torch
from harness import ROOT, close_pools
from hypothesis import HealthCheck, settings
from ipu_fixture import poptorch  # noqa: F401
from packaging.requirements import Requirement

os.environ.setdefault("USE_HUB_KERNELS", "NO")  # which transformers would download for a GPU
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # which TRL's trainers would send

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
source_of = functools.lru_cache(inspect.getsource)


def unsupported_libraries():
    """Why, for each of the `models` extra that is installed in a version that setup.cfg excludes."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    reasons = {}
    for wanted in map(Requirement, config["options.extras_require"]["models"].split()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if not wanted.specifier.contains(found := importlib.metadata.version(wanted.name), prereleases=True):
                reasons[wanted.name] = f"{wanted.name} {found} is installed, and the tests need {wanted}"
    return reasons


class Unsupported:
    """Makes a test, or a file of them, skip where it imports such a library."""

    reasons = unsupported_libraries()

    def find_spec(self, name, *_):
        if name in self.reasons:
            pytest.skip(self.reasons[name], allow_module_level=True)


sys.meta_path.insert(0, Unsupported())


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_local_rank_left():
    """A test that takes a mock GPU in this process sets it, and accelerate would then look for a launcher."""
    was_set = "LOCAL_RANK" in os.environ
    yield
    if not was_set:
        os.environ.pop("LOCAL_RANK", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give the tests of each process back end to one worker, so that the other need not start its pools too."""
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        found = re.search('backend="(shm|gloo)', f'backend="{backend}' if backend else source_of(item.function))
        if found and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.xdist_group(found[1]))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_sessionfinish():
    close_pools()

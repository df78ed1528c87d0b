"""The public surface is the one in `fixtures/public_api.txt`, so that no change to it is an accident.

To add a name, add its line there. Running this file prints the lines of the installed package.
"""

import dataclasses
import inspect
import re

import pytest
import torch
from harness import FIXTURES

import poptorch_shard as ps
from poptorch_shard.collectives.runtime import ALONE

MODULES = [ps, ps.collectives, ps.sharded, ps.nn, ps.hf, ps.testing]

# Attributes that a constructor sets show only on an instance.
INSTANCES = {
    ps.Mesh: lambda: ps.Mesh([0]),
    ps.ReplicaPool: lambda: ps.ReplicaPool(1, "simulator"),
    ps.ShardSpec: lambda: ps.ShardSpec(ps.Mesh([0]), [ps.Replicate()]),
    ps.ShardTensor: lambda: ps.shard_tensor([1.0], ps.Mesh([0]), [ps.Replicate()]),
    ps.collectives.Group: lambda: ps.collectives.Group(ALONE, ((0,),), ALONE.open((0,))),  # not an inner subclass
    ps.nn.ColumnParallelLinear: lambda: ps.nn.ColumnParallelLinear(1, 1, replication_factor=1),
    ps.nn.RowParallelLinear: lambda: ps.nn.RowParallelLinear(1, 1, replication_factor=1),
    ps.nn.VocabParallelEmbedding: lambda: ps.nn.VocabParallelEmbedding(1, 1, replication_factor=1),
}


def is_ours(kind):
    return kind.__module__.partition(".")[0] == ps.__name__


def parameters(function):
    """Names, order, kinds and defaults, as Python writes them."""
    found = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in found if not p.name.startswith("_")]))


def members(kind):
    """What the class adds to its bases from Python and torch, whose own members differ between versions."""
    names = {name for base in filter(is_ours, kind.__mro__) for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names.update(field.name for field in dataclasses.fields(kind))
    if kind in INSTANCES:
        instance = INSTANCES[kind]()
        names.update(set(dir(instance)) - set(dir(torch.nn.Module()) if isinstance(instance, torch.nn.Module) else ()))
        if kind is ps.ShardTensor:  # it forwards its table's methods, which `dir` does not list
            names |= {name for name in set(dir(torch.Tensor)) - names if hasattr(instance, name)}
    return sorted(name for name in names if not name.startswith("_"))


def lines_of(name, value):
    if inspect.ismodule(value):
        yield f"{name}: module"
    elif not inspect.isclass(value):
        yield name + (parameters(value) if callable(value) else "")
    else:
        if issubclass(value, BaseException):
            bases = [base for base in value.__mro__[1:] if base not in Exception.__mro__]
            head = name + (parameters(value) if inspect.isfunction(value.__init__) else "")
        else:
            bases = [base for base in value.__mro__[1:-1] if not is_ours(base) and "TensorBase" not in base.__name__]
            head = name + parameters(value)
        yield ", ".join([f"{head}: class", *(f"is a {base.__name__}" for base in bases)])
        for member in members(value):
            attribute = getattr(value, member, None)
            is_method = callable(attribute) and inspect.isroutine(attribute)
            yield f"{name}.{member}" + (parameters(attribute) if is_method else "")


def surface():
    exported = [(module, name) for module in MODULES for name in sorted(module.__all__)]
    return [line for m, name in exported for line in lines_of(f"{m.__name__}.{name}", getattr(m, name))]


def differences(pinned, current):
    old, new = ({re.match(r"[\w.]+", line)[0]: line for line in lines} for lines in (pinned, current))
    found = [f"removed: {old[name]}" for name in old if name not in new]
    found += [f"changed: {old[name]}\n     to: {new[name]}" for name in old if new.get(name, old[name]) != old[name]]
    return found + [f"not in the fixture: {new[name]}" for name in new if name not in old]


def test_the_public_surface_is_the_pinned_one():
    pinned = (FIXTURES / "public_api.txt").read_text()
    for kind in (ps.hf.Trainer, ps.hf.Accelerator):
        if all(map(is_ours, kind.__mro__[:-1])):  # the library of its base class is not installed
            pinned = pinned.replace(f", is a {kind.__name__}", "")
    found = differences(pinned.splitlines(), surface())
    assert not found, "\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda patch: patch.setattr(ps.testing, "__all__", ["assert_matches_dense"]), "removed: .*replicas_agree"),
        (lambda patch: patch.setattr(ps, "__all__", [*ps.__all__, "__version__"]), "not in the fixture: .*version"),
        (lambda patch: patch.delattr(ps.ShardSpec, "dim_map"), "removed: .*ShardSpec.dim_map"),
        (lambda patch: patch.setitem(ps.run_replicas.__kwdefaults__, "backend", "shm"), "changed: .*run_replicas"),
        (lambda patch: patch.setattr(ps.ReplicaPool, "close", lambda self, *, now: None), "changed: .*Pool.close"),
        (lambda patch: patch.setattr(ps, "ShardError", ValueError), "changed: .*ShardError"),
    ],
    ids=["removed name", "new name", "removed property", "default", "parameter", "base class"],
)
def test_a_change_is_noticed(monkeypatch, change, words):
    before = surface()
    change(monkeypatch)
    (found,) = differences(before, surface())
    assert re.match(words, found)


if __name__ == "__main__":
    print("\n".join(surface()))

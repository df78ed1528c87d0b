"""`ps.load` restores what `load_state_dict` would, and `extra` comes back."""

import copy
import io
import json
from collections import Counter, OrderedDict, deque, namedtuple

import numpy
import pytest
import torch
from harness import run
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import poptorch_shard as ps


class Stateful(nn.Sequential):
    def __init__(self, state=None):
        super().__init__(nn.Linear(2, 5), nn.Linear(5, 3))
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state, self.bias_then = state, self[1].bias.detach().clone()


def sharded(model, prefix=""):
    plan = {f"{prefix}0": ps.nn.Column(), f"{prefix}1": ps.nn.Row()}
    return ps.parallelize(model, ps.Mesh.from_shape((-1,)), plan)


STATES = [
    None,
    torch.arange(5),
    {"calls": 3, 4: (1.5, [None, float("inf")]), (1, 2): {"tuple": b"\xff", "tensor": 2j}},
    OrderedDict(scale=torch.ones(2, 3, dtype=torch.bfloat16), history=[torch.tensor(1), torch.empty(0)]),
    [{1}, frozenset("a"), deque([1], 3), range(1, 9, 2), Counter("aab"), bytearray(b"a")],
    [torch.Size([1]), torch.float16, torch.device("cpu"), numpy.arange(6, dtype="int16").reshape(2, 3).T],
]


@pytest.mark.parametrize("state", STATES, ids=range(len(STATES)))
def test_extra_state_comes_back(tmp_path, state):
    def body(_):
        ps.save(sharded(nn.Sequential(Stateful(state)), "0."), tmp_path / "file")
        model = sharded(nn.Sequential(Stateful(torch.zeros(1))), "0.")
        ps.load(model, tmp_path / "file")
        assert torch.equal(model[0].bias_then, model[0][1].bias)
        return repr(model[0].state)

    assert run(body, 3) == [repr(state)] * 3


def test_extra_state_in_a_buffer_object_and_in_a_plain_file(tmp_path):
    model = Stateful()
    ps.save(Stateful(io.BytesIO(b"state")), tmp_path / "ours")
    ps.load(model, tmp_path / "ours")
    assert model.state.read() == b"state"
    save_file(Stateful(torch.arange(2)).state_dict(), tmp_path / "plain")
    ps.load(model, tmp_path / "plain")
    assert model.state.tolist() == [0, 1]


@pytest.mark.parametrize("state", [object(), namedtuple("Point", "x")(1), numpy.array([None]), {"f": print}])
def test_extra_state_that_would_not_come_back_is_refused(tmp_path, state):
    with pytest.raises(ps.ShardError, match="0._extra_state holds a .* nothing is pickled"):
        ps.save(nn.Sequential(Stateful(state)), tmp_path / "file")
    assert not list(tmp_path.iterdir())


class Hooked(nn.Sequential):
    """Its loader swaps two buffers, keeps a third, resizes a fourth, and reads the version."""

    _version = 3

    def __init__(self, length=2):
        super().__init__(nn.Linear(2, 5), nn.Linear(5, 3))
        for name in "abc":
            self.register_buffer(name, torch.randn(2))
        self.register_buffer("table", torch.randn(length))
        self.register_load_state_dict_post_hook(self.derive)

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        state[f"{prefix}a"], state[f"{prefix}b"] = state[f"{prefix}b"], state[f"{prefix}a"]
        state[f"{prefix}c"], state[f"{prefix}0.weight"] = self.c, state[f"{prefix}0.weight"] * metadata["version"]
        self.table = torch.empty_like(state[f"{prefix}table"])
        super()._load_from_state_dict(state, prefix, metadata, *others)

    @staticmethod
    def derive(module, _):
        module.derived = module[1].bias.sum().item()


@pytest.mark.parametrize("length", [2, 4])
def test_overrides_and_hooks_give_what_load_state_dict_gives(tmp_path, length):
    source, start = nn.Sequential(Hooked(length), nn.Linear(1, 1)), nn.Sequential(Hooked(), nn.Linear(1, 1))
    source[0]._version = 2
    ps.save(source, tmp_path / "file")
    expected = copy.deepcopy(start)
    expected.load_state_dict(source.state_dict())

    def body(_):
        model = sharded(copy.deepcopy(start), "0.")
        ps.load(model, tmp_path / "file")
        return ps.full_state_dict(model), model[0].derived

    assert_close(run(body, 3), [(expected.state_dict(), expected[0].derived)] * 3, rtol=0, atol=0)


def test_a_hook_may_rename_and_what_it_leaves_unmatched_changes_nothing(tmp_path):
    def rename(state, *_):
        state.update({name[4:]: state.pop(name) for name in list(state) if name.startswith("old.")})

    source = nn.Sequential(nn.Linear(2, 6), nn.Linear(6, 3)).state_dict()
    old = {f"old.{name}": value for name, value in source.items()}
    wrong = {
        "lacks more": {**old, "more": torch.ones(1)},
        r"0.weight .* shape \(2, 2\) of one replica's shard": {
            **old,
            "old.0.weight": torch.ones(2, 2),
        },  # a shard's shape
        "size mismatch for 1.bias": {**old, "old.1.bias": torch.ones(4)},
    }
    for index, tensors in enumerate([old, *wrong.values()]):
        save_file(tensors, tmp_path / str(index))

    def body(_):
        model = sharded(nn.Sequential(nn.Linear(2, 6), nn.Linear(6, 3)))
        model._register_load_state_dict_pre_hook(rename)
        before = ps.full_state_dict(model)
        for index, words in enumerate(wrong, 1):
            with pytest.raises(ps.ShardError, match=words):
                ps.load(model, tmp_path / str(index))
            assert_close(ps.full_state_dict(model), before, rtol=0, atol=0)
        ps.load(model, tmp_path / "0")
        return ps.full_state_dict(model)

    assert_close(run(body, 3), [source] * 3, rtol=0, atol=0)


def test_a_post_hook_may_forgive_a_missing_key(tmp_path):
    source, model = nn.Linear(2, 2, bias=False), nn.Linear(2, 2)
    ps.save(source, tmp_path / "file")
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.remove("bias"))
    ps.load(model, tmp_path / "file")
    assert torch.equal(model.weight, source.weight)


def test_a_hook_that_raises_on_one_replica_raises_on_all(tmp_path):
    ps.save(Stateful(), tmp_path / "file")

    def body(group):
        model = sharded(Stateful())
        model.register_load_state_dict_post_hook(lambda *_: [None][group.rank])
        with pytest.raises(IndexError if group.rank else ps.ShardError, match="index out of range"):
            ps.load(model, tmp_path / "file")

    run(body, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "make_target"),
    [
        (lambda: nn.utils.spectral_norm(nn.Linear(2, 3)), None),
        (lambda: nn.utils.parametrizations.orthogonal(nn.Linear(2, 3)), None),
        (lambda: nn.Sequential(*[nn.BatchNorm1d(2)] * 2, nn.InstanceNorm1d(2, affine=True)), None),
        (lambda: nn.Linear(2, 3), lambda: nn.LazyLinear(3)),
        pytest.param(lambda: nn.Linear(2, 3), lambda: torch.jit.script(nn.Linear(2, 3)), marks=pytest.mark.slow),
        pytest.param(lambda: nn.BatchNorm1d(2), lambda: torch.compile(nn.BatchNorm1d(2)), marks=pytest.mark.slow),
    ],
)
def test_torchs_own_loaders(tmp_path, make, make_target):
    source, model = make(), (make_target or make)()
    source(torch.randn(4, 2, 2))
    ps.save(source, tmp_path / "file")
    ps.load(model, tmp_path / "file")
    assert_close(ps.full_state_dict(model), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 2, 5]),
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.MultiStepLR(o, [1])], [3]),
    ],
)
def test_a_schedulers_state_comes_back_equal(tmp_path, make):
    model = nn.Linear(1, 1)
    extra = {"scheduler": make(torch.optim.SGD(model.parameters(), lr=1)).state_dict()}
    ps.save(model, tmp_path / "file", extra=extra)
    assert repr(ps.load(model, tmp_path / "file")) == repr(extra)


def test_extra_keeps_its_keys_and_gives_lists_for_tuples(tmp_path):
    model, path = nn.Linear(1, 1), tmp_path / "file"
    ps.save(model, path, extra={1: (2,), "1": numpy.int64(3), (4, None): torch.tensor(0.5), None: {"tuple": ()}})
    assert ps.load(model, path) == {1: [2], "1": 3, (4, None): torch.tensor(0.5), None: {"tuple": []}}
    ps.save(model, path, extra={"shape": (1, (2,)), "tuple": {"tensor": "\u00e9"}})
    with safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["poptorch_shard"])["extra"]
    assert ps.load(model, path) == stored == {"shape": [1, [2]], "tuple": {"tensor": "\u00e9"}}

"""`torch.compile` gives eager's values, from eager's transfers in eager's order."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
from harness import SLOW_GLOO, SLOW_SHM, python, run, unchecked
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard import collectives as C
from poptorch_shard.collectives.compat import CAN_COMPILE
from poptorch_shard.sharded import kernel

pytestmark = pytest.mark.skipif(not CAN_COMPILE, reason="this torch has no ops with ordered effects")
slow = pytest.mark.slow
COMPILERS = ["aot_eager", pytest.param("inductor", marks=slow)]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def compare(function, inputs, parameters=(), compiler="aot_eager", **options):
    """Returns the calls of the eager function and of the compiled one."""
    results, calls = [], []
    for each in (function, torch.compile(function, backend=compiler, **{"fullgraph": True, **options})):
        with C.record() as made:
            y = each(*inputs)
            upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
            results.append(
                (y, torch.autograd.grad(y, [*(x for x in inputs if x.requires_grad), *parameters], upstream))
            )
        calls.append(made)
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    return calls


def mlp(between=nn.Tanh(), style=None, **options):  # noqa: B008
    model = nn.Sequential(nn.Linear(4, 6 if style else 7), between, nn.Linear(6 if style else 7, 5))
    plan = {"0": ps.nn.Column(**options), "2": ps.nn.Row(**options), **({"1": style} if style else {})}
    return ps.parallelize(model, ps.Mesh([0, 1, 2]), plan)


def collectives(group):
    mesh, uneven = ps.Mesh([2, 0, 1]), {"dim": 1, "sizes": (3, 0, 1)}

    def function(x):
        (
            C.all_reduce_cross_replica_sum(x.detach(), 3),
            C.all_reduce_cross_replica_sum(x.detach(), 3),
        )  # unused, and alike
        y = C.reduce_scatter_cross_replica_sum(C.all_gather_cross_replica(x, group) * mesh.rank, mesh)
        y = C.broadcast_cross_replica(C.all_to_all_single_cross_replica(y, C.world()), group, src=1)
        y = C.all_gather_cross_replica_identical_grads_in(C.slice_cross_replica(y, group, **uneven), group, **uneven)
        own = C.shift_cross_replica(y * mesh.rank, group, offset=2, wrap=False)[:, : uneven["sizes"][group.rank]]
        own = C.halo_exchange_cross_replica(own, group, before=2, after=3, wrap=True, **uneven)
        y = y + C.halo_exchange_cross_replica(own[:, -4:], group, dim=0, before=1, after=0)[:3]
        top = C.all_reduce_cross_replica_max(y, group, out=torch.empty(3, 4))
        y = C.all_reduce_cross_replica_sum(y, group, insert_in_grad_graph=True) * C.replica_index(x, group)
        return C.all_reduce_cross_replica_sum(y + top, group)

    return function, [(leaf(3, 4) * (group.rank + 1)).detach().requires_grad_()]


def ready_early(group):
    """Calls that no data orders, and whose inputs differ between replicas in when they are ready."""

    def function(x):
        slow_input = C.all_reduce_cross_replica_sum((x @ x.T).tanh() @ x, group)
        inputs = [torch.zeros(size, 50) if size == group.rank + 1 else x[:size].repeat(1, 10) for size in (1, 3, 2)]
        parts = [C.reduce_scatter_cross_replica_sum(each.detach().repeat(3, 1, 1), group) for each in inputs]
        return slow_input * parts[2].sum() + parts[0].sum() - parts[1].sum()

    return function, [leaf(4, 5)]


def chunked_matmul(group):
    return (lambda x, y: ps.sharded.rowcolrow_sharded_matmul(x, y, group, 2)), [leaf(12, 9), leaf(9, 2)]


def layers(_):
    return (model := mlp()), [leaf(3, 4)], list(model.parameters())


def sequence(_):
    return (model := mlp(sequence_dim=1)), [leaf(3, 2, 4)], list(model.parameters())


def head_and_loss(group):
    target = torch.tensor([0, 9, -100, 4, 5])

    def function(hidden, weight):
        return ps.nn.linear_cross_entropy(hidden, weight, target, group, vocab_size=10, label_smoothing=0.1)

    return function, [leaf(5, 4), leaf(3 + (group.rank == 0), 4)]


class OwnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return C.all_reduce_cross_replica_sum(x, 3)

    @staticmethod
    def backward(ctx, grad):
        return C.all_reduce_cross_replica_sum(grad, 3)


def own_function(_):
    return (lambda x: OwnFunction.apply(x * 2) * 3), [leaf(3)]


def causal_model(family, vocabulary):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = transformers.AutoConfig.for_model(family, vocab_size=vocabulary, intermediate_size=39, head_dim=4, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama(_):
    model, ids = ps.parallelize(causal_model("llama", 51), ps.Mesh([0, 1, 2])), torch.randint(51, (2, 7))
    labels = ids.masked_fill(torch.arange(7) > 4, -100)
    return (lambda ids: model(ids, labels=labels).loss), [ids], list(model.parameters())


def same_as_eager(group, case, compiler):
    eager, compiled = compare(*case(group), compiler=compiler)
    assert eager and compiled == eager


@pytest.mark.parametrize(
    ("case", "compiler"),
    [
        *((case, "aot_eager") for case in (collectives, chunked_matmul, layers, own_function)),
        *(pytest.param(case, "aot_eager", marks=slow) for case in (sequence, head_and_loss)),
        *(pytest.param(case, "inductor", marks=slow) for case in (collectives, ready_early, llama)),
        (layers, "eager"),
    ],
)
def test_one_graph(case, compiler):
    run(same_as_eager, 3, case, compiler)


@pytest.mark.parametrize("backend", [SLOW_SHM, SLOW_GLOO])
def test_processes_and_their_groups(backend):
    def body(group):
        import torch.distributed as dist
        from torch.distributed.device_mesh import DeviceMesh

        for form in (group, dist.new_group([0, 1]), DeviceMesh("cpu", [0, 1])):
            x, function = torch.full((2,), group.rank + 1.0), C.all_reduce_cross_replica_sum
            torch.compiler.reset()
            assert torch.compile(lambda x: function(x, form), backend="aot_eager", fullgraph=True)(x).tolist() == [3, 3]  # noqa: B023

    run(body, 2, backend=backend)


@pytest.mark.skipif(kernel.compat.ONEDNN_LINEAR is None, reason="this torch has no oneDNN")
def test_the_graphs_hold_the_products_on_either_kernel(monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    def body(group):
        seen = []

        def note(graph, _):
            nodes = graph.graph.nodes
            seen.extend(str(node.args[1] if "with_effects" in str(node.target) else node.target) for node in nodes)
            return graph

        same_as_eager(group, chunked_matmul, aot_autograd(fw_compiler=note))
        return seen

    monkeypatch.setattr(kernel, "LEAST_WORK", 1)
    monkeypatch.setattr(kernel, "_USES_OF_A_COPY", 1)
    for prefers, product in ((False, "aten.mm.default"), (True, "poptorch_shard.linear.default")):
        monkeypatch.setattr(kernel, "PREFERS_ONEDNN", prefers)
        torch.compiler.reset()
        seen = run(body, 3)[0]
        assert seen.count("poptorch_shard.collective.default") == 6
        assert prefers or "addmm" in "".join(seen)
        assert product in seen


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: C.reduce_scatter_cross_replica_sum(x, 3, dim=0, sizes=[len(x) - 2, 0, 2]),
        lambda x, k: C.halo_exchange_cross_replica(x, 3, dim=0, before=len(x) // 2, after=k),
        lambda x, k: C.slice_cross_replica(x, 3, dim=0, sizes=[k, len(x) - k, 0]),
        lambda x, k: C.shift_cross_replica(x, 3, offset=k),
        lambda x, k: C.broadcast_cross_replica(x, 3, src=k),
        lambda x, k: C.all_gather_cross_replica(x, 3, dim=k - 2),
    ],
    ids=["sizes", "halo", "slice", "offset", "src", "dim"],
)
def test_integer_arguments_may_change_between_calls(function):
    def body(group):
        torch.compiler.reset()
        torch.manual_seed(group.rank)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        for rows, k in [(5, 1), (7, 2), (8, 0), (7, 1)]:
            x, results = leaf(rows, 4), []
            for each in (function, compiled):
                y = each(x, k)
                upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(group.rank))
                results.append((y, torch.autograd.grad(y, x, upstream)))
            assert_close(*results)

    run(body, 3, backend="shm")


def test_replicas_with_equal_shapes_share_a_graph_but_not_a_position():
    def body(group):
        own, index = (
            torch.compile(f, backend="aot_eager", fullgraph=True) for f in (C.slice_cross_replica, C.replica_index)
        )
        return (own(x := torch.arange(12), group, dim=0) + index(x, group)).item()

    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert ps.run_replicas(body, 12) == list(range(0, 24, 2))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 2


def test_simulated_replicas_that_copy_a_function_can_compile_it():
    weight = leaf(3)  # so that each replica gets its own copy of the function and its globals

    def function(x):
        return C.all_reduce_cross_replica_sum(x * weight, 3)

    def body(group):
        return torch.compile(function, backend="eager", fullgraph=True)(torch.ones(3)).detach()

    assert_close(ps.run_replicas(body, 3), [3 * weight.detach()] * 3)


def sliced_list(_):
    model = mlp()
    return (lambda x: model[:2](x)), [leaf(3, 4)]  # which makes a module, and so runs our hook


@pytest.mark.parametrize("case", [sliced_list, *(pytest.param(case, marks=slow) for case in (collectives, llama))])
def test_an_import_needs_no_new_graph(case):
    def body(group):
        (function, inputs, *_), graphs = case(group), []
        compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        names = [f"new_{count}_{group.rank}" for count in range(3)]
        for name in names:
            compiled(*inputs)
            sys.modules[name] = types.ModuleType("new")
        [sys.modules.pop(name) for name in names]
        return len(graphs)

    assert max(run(body, 3)) == 1


@slow
def test_changing_shapes_need_few_graphs():
    def body(group):
        model, y = mlp(), leaf(5, 2)

        def function(x):
            return ps.sharded.rowcolrow_sharded_matmul(model(x), y, group, 2)

        for rows in range(2, 14):
            compare(function, [leaf(rows, 4)], [y])

    run(body, 3)


@pytest.mark.parametrize("layout", [pytest.param(name, marks=slow) for name in ("rowcolrow", "colreprep", "reprowcol")])
def test_the_planner_takes_changing_shapes_and_a_result_can_change_in_place(layout):
    def body(group):
        def function(x, y):
            return ps.sharded.sharded_matmul(x, y, group, layout).relu_()

        def shard(x, word):
            return x if word == "rep" else x.chunk(3, -1 - (word == "row"))[group.rank]

        for batch, m, k in [(2, 6, 9), (4, 12, 9), (5, 18, 6)]:
            compare(function, [shard(leaf(batch, m, k), layout[:3]), shard(leaf(k, 15), layout[3:6])])

    run(body, 3)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 100), nn.Linear(100, 32)

    def forward(self, x):
        hidden = F.dropout(self.up(x), 0.5, self.training)  # no module tells of it
        with ps.nn.shared_random():
            side = F.dropout(x.repeat(1, 8), 0.5, self.training)
        return F.dropout(self.down(hidden), 0.5, self.training), hidden, side


def dropping():
    return ps.parallelize(Dropping(), ps.Mesh([0, 1, 2]), unchecked({"up": ps.nn.Column(), "down": ps.nn.Row()}))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_dropout_has_one_mask_for_a_replicated_tensor_and_others_for_shards(compiler):
    def body(group):
        model, x = dropping(), torch.randn(3, 4)
        compiled, optimizer, masks = (
            torch.compile(model, backend=compiler),
            torch.optim.SGD(model.parameters(), 0.1),
            [],
        )
        for _ in range(2):
            torch.rand(group.rank)
            y, hidden, side = compiled(x)
            y.square().sum().backward()
            optimizer.step()
            masks.append([str((t[:, :32] == 0).tolist()) for t in (y, hidden, side)])
        ps.testing.assert_replicas_agree(model)
        return masks

    masks = [each for own in run(body, 3) for each in own]
    assert [len(set(kind)) for kind in zip(*masks)] == [2, 6, 2]


@pytest.mark.slow
def test_dropout_under_fullgraph_says_what_to_do():
    def body(_):
        compiled = torch.compile(dropping(), backend="aot_eager", fullgraph=True)
        with torch.no_grad():
            compiled.eval()(torch.randn(3, 4))
        compiled.train()(torch.randn(3, 4))

    with pytest.raises(Exception, match="Compile without fullgraph=True, or turn dropout off"):
        ps.run_replicas(body, 3)


def test_activation_checkpointing_breaks_the_graph():
    def body(_):
        model = mlp()
        eager, compiled = compare(
            lambda x: checkpoint(model, x * 2, use_reentrant=False) * 3, [leaf(3, 4)], fullgraph=False
        )
        assert compiled == eager

    run(body, 3)


@slow
def test_an_uneven_sequence_needs_a_graph_break():
    def body(group):
        model, x = mlp(sequence_dim=1), leaf(2, (3, 3, 1)[group.rank], 4)
        with pytest.raises(ps.ShardError, match=r"hold \[3, 3, 1\] positions .* compile without fullgraph"):
            torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)(x)
        compare(lambda x: model(x), [x], list(model.parameters()), fullgraph=False)

    run(body, 3)


@slow
def test_summed_gradients_and_a_penalty():
    def body(_):
        model = mlp(nn.LayerNorm(2), ps.nn.sum_gradients)
        compare(lambda x: model(x) + model[1].weight.square().sum(), [leaf(3, 4)], list(model.parameters()))

    run(body, 3)


def test_bad_calls_raise_our_errors_on_all_replicas():
    def body(group):
        embedding = ps.nn.VocabParallelEmbedding(6, 2, replication_factor=group)
        for function, message in [
            (lambda x: C.reduce_scatter_cross_replica_sum(x + 1, group, dim=0), "cannot split dim 0"),
            (lambda x: ps.sharded.repcolcol_sharded_matmul(x + 1, x, group), "inner dims differ"),
            (lambda x: C.all_reduce_cross_replica_sum(x + 1, 2), "does not fit the 3 replicas"),
            (lambda x: embedding(x.long() * 7), "token id 7"),
        ]:
            with pytest.raises(ps.ShardError, match=message):
                torch.compile(function, backend="aot_eager")(torch.ones(4, 2))
        return C.all_reduce_cross_replica_sum(torch.ones(()), group).item()

    assert run(body, 3) == [3] * 3


@slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_step_weights_the_parts_of_a_compiled_model(in_place):
    ids = torch.randint(51, (4, 5))
    labels = ids.masked_fill(torch.arange(20).view(4, 5) % 7 < 3, -100)

    def body(_):
        losses, mesh = [], ps.Mesh([0, 1, 2])
        for compiled in (False, True):
            torch.manual_seed(0)
            model = ps.parallelize(causal_model("qwen3", 51), mesh)
            if compiled and in_place:
                model.compile(backend="aot_eager", fullgraph=True)
            elif compiled:
                model = torch.compile(model, backend="aot_eager", fullgraph=True)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            step = ps.training_model(model, optimizer, mesh, accumulation_steps=2 if compiled else 1)
            losses.append([step(ids, labels=labels) for _ in range(3)])
        assert_close(*losses)

    run(body, 3)


@slow
def test_eager_code_never_imports_the_compiler():
    script = (
        "import sys, torch, poptorch_shard as ps\n"
        "ps.run_replicas(lambda g: ps.nn.ColumnParallelLinear(2, 2, replication_factor=g)(torch.ones(2)), 2)\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    assert python("-c", script).returncode == 0

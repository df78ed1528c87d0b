"""`ShardStrategy` under Trainer and Fabric, against "ddp" with the dense model and as many data replicas."""

import copy
import json
import os

import pytest
import torch
from harness import python, run
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

import poptorch_shard as ps

pytest.importorskip("lightning")
pytestmark = pytest.mark.slow

import lightning as L  # noqa: E402
import torchmetrics  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision, TorchCheckpointIO  # noqa: E402

from poptorch_shard.lightning import ShardStrategy, _Running  # noqa: E402

X, Y = torch.randn(13, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64).split([5, 3], 1)
PLAN = {"net.0": ps.nn.Column(), "net.2": ps.nn.Row()}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
QUIET.update(logger=False, enable_checkpointing=False)


def loader(count, batch_size, **options):
    return DataLoader(TensorDataset(X[:count], Y[:count]), batch_size, **options)


def mlp(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Dropout(dropout)).double()


class Regression(L.LightningModule):
    """It has no `forward`."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.net, self.rows, self.norms = mlp(dropout), torchmetrics.SumMetric(), []

    def training_step(self, batch):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.log("loss", loss, on_epoch=True, on_step=False, sync_dist=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(float(ps.clip_grad_norm_(self, torch.inf)))

    def validation_step(self, batch):
        self.log("error", (self.net(batch[0]) - batch[1]).abs().mean(), sync_dist=True)
        self.log("count", float(len(batch[0])), sync_dist=True, reduce_fx="sum")
        self.rows(len(batch[0]))
        self.log("rows", self.rows)
        self.gathered = self.all_gather(batch[0]).flatten(0, -2)

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Manual(Regression):
    """It has a `forward`, and so an example for it."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.example_input_array = False, X[:2]

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        self.manual_backward((self(batch[0]) - batch[1]).square().mean())
        self.clip_gradients(self.optimizers(), 0.3, "norm")
        self.optimizers().step()
        self.optimizers().zero_grad()


class FullySharded(Regression):
    def configure_model(self):
        if isinstance(strategy := self.trainer.strategy, ShardStrategy) and not hasattr(self.net, "reshard"):
            ps.fully_shard(ps.parallelize(self.net, strategy.mesh, example_inputs=X), strategy.mesh)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        ps.clip_grad_norm_(self, gradient_clip_val)


def ddp(kind=L.pytorch.strategies.DDPStrategy):
    return kind(
        cluster_environment=_Running(), parallel_devices=[torch.device("cpu")] * torch.distributed.get_world_size()
    )


def outcome(strategy, kind=Regression):
    """13 rows make a short last batch, and do not go evenly to the data replicas. Neither do 7."""
    options = {} if kind is Manual else {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    trainer, module = L.Trainer(strategy=strategy, max_epochs=2, **QUIET, **options), kind()
    order = {"sampler": DistributedSampler(X, 1, 0)} if strategy == "auto" else {"shuffle": True}
    trainer.fit(module, loader(13, 3, **order), loader(7, 2))
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    result = metrics, module.norms, module.gathered, trainer.validate(module, loader(7, 2), verbose=False)
    predicted = None if kind is FullySharded else trainer.predict(module, loader(5, 2))
    if isinstance(strategy, ShardStrategy) and kind is not FullySharded:
        assert isinstance(module.net[0].weight, ps.SplitTensor) == (strategy.mesh.size("tensor") > 1)
    return *result, predicted, ps.full_state_dict(module)


@pytest.mark.parametrize(
    ("data", "tensor", "kind", "options"),
    [
        (2, 2, Regression, {"plan": PLAN}),
        (1, 2, Regression, {"example_inputs": X[:2]}),
        (2, 1, Regression, {}),
        (2, 2, Manual, {}),
        (2, 2, FullySharded, {}),
    ],
    ids=["both axes", "tensor", "data", "manual", "fully_shard"],
)
def test_trainer_gives_the_results_of_ddp(data, tensor, kind, options):
    results = run(lambda _: outcome(ShardStrategy(tensor, **options), kind), data * tensor, backend="shm")
    expected = run(lambda _: outcome(ddp(), kind), data, backend="shm") if data > 1 else [outcome("auto", kind)]
    assert max(expected[0][1]) > 0.299, "nothing is clipped"
    assert_close(results, [each for each in expected for _ in range(tensor)], rtol=1e-6, atol=1e-7)  # logs are float32


class Language(L.LightningModule):
    def __init__(self, model, folder=None):
        super().__init__()
        self.model, self.folder = model, folder

    def configure_model(self):
        if self.model is None:
            from hf_models import Causal

            self.model = ps.hf.from_pretrained(Causal, self.folder, self.trainer.strategy.mesh)

    def training_step(self, ids):
        return self.model(input_ids=ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("is_loaded", [False, True], ids=["dense", "loaded in shards"])
def test_a_transformers_model_needs_no_plan(is_loaded, tmp_path):
    from hf_models import Causal, tiny

    tiny("llama").save_pretrained(tmp_path / "base")

    def trained(group):
        module = Language(None if group and is_loaded else Causal.from_pretrained(tmp_path / "base"), tmp_path / "base")
        strategy = ShardStrategy(2) if group else "auto"
        trainer = L.Trainer(strategy=strategy, max_epochs=2, gradient_clip_val=0.5, **QUIET)
        trainer.fit(module, DataLoader(torch.arange(3, 33).view(6, 5), 3 if group else 6))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert isinstance(module.model.lm_head.weight, ps.SplitTensor) == bool(group)
        return torch.load(tmp_path / "last.ckpt")["state_dict"]

    assert_close(run(trained, 4, backend="shm"), [trained(None)] * 4)


class Marking(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint({**checkpoint, "by plugin": True}, path)


def fitted(group, tensor, folder, resume=None, kind=Regression, plugins=None):
    """The whole batch is always 4 rows. Without `tensor`, it is Lightning alone."""
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", "epoch", mode="max", save_top_k=2)
    options = {**QUIET, "enable_checkpointing": True, "callbacks": [saving], "plugins": plugins, "gradient_clip_val": 1}
    strategy = ShardStrategy(tensor, PLAN) if tensor else "auto"
    trainer, module = L.Trainer(strategy=strategy, max_epochs=3, use_distributed_sampler=False, **options), kind()
    data = group.size // tensor if tensor else 1
    rows = range(group.rank // tensor if tensor else 0, 12, data)
    trainer.fit(module, loader(12, 4 // data, sampler=rows), loader(7, 7), ckpt_path=resume)
    return ps.full_state_dict(module)


def test_a_checkpoint_resumes_at_another_count_and_from_or_by_lightning_alone(tmp_path):
    expected = fitted(None, 0, tmp_path / "plain")
    results = run(fitted, 4, 2, tmp_path / "ours", backend="shm")
    assert sorted(os.listdir(tmp_path / "ours")) == ["epoch=1.ckpt", "epoch=2.ckpt"]
    ours, plain = tmp_path / "ours" / "epoch=1.ckpt", tmp_path / "plain" / "epoch=1.ckpt"
    results += run(fitted, 2, 1, tmp_path / "a", ours, backend="shm")
    results += run(fitted, 4, 4, tmp_path / "b", plain, Regression, [Marking()], backend="shm")
    results += run(fitted, 4, 2, tmp_path / "c", ours, FullySharded, backend="shm")
    results += [fitted(None, 0, tmp_path / "d", ours)]
    results += [Regression.load_from_checkpoint(tmp_path / each / "epoch=2.ckpt").state_dict() for each in "bc"]
    assert_close(results, [expected] * len(results))
    assert torch.load(tmp_path / "b" / "epoch=2.ckpt")["by plugin"]


def fabric_loop(strategy, path, resumes=False):
    fabric = L.Fabric(accelerator="cpu", strategy=strategy)
    fabric.launch()
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    model(X).sum().backward()
    optimizer.step()  # so that it has a state before the model is sharded
    optimizer.zero_grad()
    model, optimizer = fabric.setup(model, optimizer)
    state, log = {"model": model, "optimizer": optimizer, "epoch": 0}, []
    if resumes:
        assert fabric.load(path, state) == {}
    batches = fabric.setup_dataloaders(loader(13, 3))
    for epoch in range(state["epoch"], 2):
        if epoch == 1 and not resumes:
            fabric.save(path, {**state, "epoch": epoch})
        log.clear()
        for index, (x, y) in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=index == 0):
                fabric.backward(loss := (model(x) - y).square().mean())
            if index:
                log.append([fabric.all_reduce(loss.detach()), fabric.clip_gradients(model, optimizer, max_norm=0.3)])
                optimizer.step()
                optimizer.zero_grad()
    return log, fabric.all_gather(x), model(X).detach()


def test_fabric_gives_the_results_of_ddp_and_shares_its_checkpoints(tmp_path):
    def ours(_, tensor, *args):
        result = fabric_loop(strategy := ShardStrategy(tensor, example_inputs=X[:2]), *args)
        strategy.teardown()
        return result

    def dense(_, *args):
        return fabric_loop(ddp(L.fabric.strategies.DDPStrategy), *args)

    expected = run(dense, 2, tmp_path / "plain.ckpt", backend="shm")[0]
    results = run(ours, 4, 2, tmp_path / "ours.ckpt", backend="shm")
    results += run(ours, 2, 1, tmp_path / "ours.ckpt", True, backend="shm")
    results += run(ours, 4, 2, tmp_path / "plain.ckpt", True, backend="shm")
    results += run(dense, 2, tmp_path / "ours.ckpt", True, backend="shm")
    assert_close(results, [expected] * len(results))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(precision):
    """The scale starts too high for float16, so the first steps are skipped."""

    def trained(strategy):
        plugin = MixedPrecision(
            precision, "cpu", torch.amp.GradScaler("cpu", 2.0**19) if "bf" not in precision else None
        )
        trainer, module = L.Trainer(strategy=strategy, max_epochs=2, plugins=[plugin], **QUIET), Regression().float()
        module.on_before_optimizer_step = lambda _: None
        trainer.fit(module, DataLoader(TensorDataset(X.float(), Y.float()), 2))
        return plugin.state_dict().get("scale", 0), ps.full_state_dict(module)

    expected = run(lambda _: trained(ddp()), 2, backend="shm")[0]
    assert expected[0] < 2**19
    assert_close(run(lambda _: trained(ShardStrategy(2, PLAN)), 4, backend="shm"), [expected] * 4, rtol=0, atol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("tensor", [1, 2])
def test_on_gpus(tensor):
    class Summing(Regression):
        def log(self, name, value, **options):
            super().log(name, value, **{**options, "reduce_fx": "sum"})  # a mean needs NCCL's average of ints

    def trained(group):
        options = {"accelerator": "cuda", "strategy": ShardStrategy(tensor, PLAN)} if group else {}
        trainer, module = L.Trainer(max_epochs=2, **{**QUIET, **options}), Summing()
        trainer.fit(module, loader(12, 12), loader(6, 6))
        assert group is None or trainer.strategy.root_device == torch.device("cuda", group.rank)
        return float(trainer.callback_metrics["rows"]), ps.full_state_dict(module)

    assert_close(run(trained, 2, backend="nccl"), [trained(None)] * 2)


class Noise(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index] + torch.randn(5), Y[index]


def test_a_tensor_group_shares_its_random_numbers_and_the_groups_do_not():
    class Drawing(Regression):
        def training_step(self, batch):
            self.norms.append((torch.rand(()).item(), batch[0].sum().item()))
            return super().training_step(batch)

    def body(group):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PL_SEED_WORKERS", "1")
            module = Drawing(dropout=0.5)
            torch.manual_seed(group.rank % 2)
            trainer = L.Trainer(strategy=ShardStrategy(2, PLAN), max_steps=1, **QUIET)
            trainer.fit(module, DataLoader(Noise(), 2, num_workers=1))
        return module.norms[0]

    a, b, c, d = run(body, 4, backend="shm")
    assert a == b and c == d and a[0] != c[0]


def test_what_cannot_work_is_refused():
    def body(group):
        def fit(strategy, batches=None, **options):
            L.Trainer(strategy=strategy, max_steps=1, **QUIET, **options).fit(Regression(), batches or loader(4, 2))

        with pytest.raises(ps.ShardError, match=r"2 device\(s\) do not form groups of tensor=3"):
            fit(ShardStrategy(3))
        with pytest.raises(ps.ShardError, match="sync_batchnorm=True"):
            fit(ShardStrategy(2, PLAN), sync_batchnorm=True)
        with pytest.raises(ps.ShardError, match="passed different batches"):
            fit(ShardStrategy(2, PLAN), loader(4, 1, sampler=[group.rank]), use_distributed_sampler=False)
        with pytest.raises(ps.ShardError, match="example_inputs"):
            fit(ShardStrategy(2))

    run(body, 2, backend="shm")
    with pytest.raises(ps.ShardError, match="cannot run in the simulator"):
        run(lambda _: L.Fabric(accelerator="cpu", strategy=ShardStrategy(2)), 2)
    with pytest.raises(ps.ShardError, match=r"3 device\(s\) do not form groups of tensor=2"):
        L.Trainer(strategy=ShardStrategy(2), devices=3, **QUIET)
    with pytest.raises(ps.ShardError, match="have not started"):
        ShardStrategy(2).mesh  # noqa: B018


class Parts(L.LightningModule):
    """No child holds all its weights, and its training step does not call its `forward`."""

    def __init__(self, middle, step=lambda self, x: self.head(self.net(x))):
        super().__init__()
        self.net, self.head, self.step = mlp(), nn.Linear(3, 3).double(), step
        self.net[1] = middle

    def forward(self, x):
        return self.head(self.net(x))

    def training_step(self, batch):
        return (self.step(self, batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class NoForward(Parts):
    forward = L.LightningModule.forward


class Compiled(Parts):
    def on_fit_start(self):
        self.net = torch.compile(self.net, backend="eager")


class CompiledInPlace(Parts):
    def on_fit_start(self):
        self.net.compile(backend="eager")


def test_a_plan_is_checked_where_the_steps_call_parts_of_the_module():
    def trained(module, strategy):
        L.Trainer(strategy=strategy, max_epochs=1, use_distributed_sampler=False, **QUIET).fit(module, loader(6, 2))
        assert not any("DirectCalls" in repr(each._forward_pre_hooks) for each in module.modules())
        return ps.full_state_dict(module)

    def layer_by_layer(self, x):
        return self.net[2](self.net[1](self.net[0](x)))

    def late(self, x):
        return self.net(x) if self.global_step == 2 else self.head(x[:, :3])

    def checkpointed(self, x):
        return torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False)

    right = [(Parts, nn.Tanh()), (NoForward, nn.Tanh(), checkpointed), (Compiled, nn.Tanh())]

    def body(_):
        for kind, *step in [(Parts,), (NoForward,), (Compiled,), (CompiledInPlace,), (Parts, late)]:
            with pytest.raises(ps.ShardError, match=r"net is called outside \w+.forward.* input of net.2 has other"):
                trained(kind(nn.Softmax(-1), *step), ShardStrategy(2, PLAN))
        with pytest.raises(ps.ShardError, match=r"net.0 is called outside Parts.forward.* the output has the shape"):
            trained(Parts(nn.Softmax(-1), layer_by_layer), ShardStrategy(2, PLAN))
        return [trained(kind(*args), ShardStrategy(2, PLAN)) for kind, *args in right]

    assert_close(run(body, 2, backend="shm"), [[trained(kind(*args), "auto") for kind, *args in right]] * 2)


def test_a_plan_is_checked_where_a_fabric_loop_calls_parts_of_the_module():
    def body(_):
        fabric = L.Fabric(accelerator="cpu", strategy=ShardStrategy(2, PLAN))
        fabric.launch()
        wrong, right = (fabric.setup(Parts(middle)) for middle in (nn.Softmax(-1), nn.Tanh()))
        for module in (copy.deepcopy(wrong.module), wrong, wrong):
            with pytest.raises(ps.ShardError, match="net is called outside Parts.forward"):
                module.training_step((X, Y))
        whole = fabric.setup(torch.compile(Parts(nn.Tanh()), backend="eager", fullgraph=True))
        fabric.strategy.teardown()
        return [
            loss.detach() for loss in (right.training_step((X, Y)), *((whole(X) - Y).square().mean() for _ in range(2)))
        ]

    assert_close(run(body, 2, backend="shm"), [[Parts(nn.Tanh()).training_step((X, Y))] * 3] * 2)


def test_a_metric_outside_the_module_counts_each_tensor_group_once():
    def total(**options):
        metric = torchmetrics.SumMetric(**options)
        metric.update(1)
        return int(metric.compute())

    class Counting(L.Callback):
        def on_validation_end(self, *_):
            self.totals = total(), total(process_group=torch.distributed.group.WORLD)

    def body(_):
        trainer = L.Trainer(strategy=ShardStrategy(2, PLAN), callbacks=[counting := Counting()], **QUIET)
        trainer.validate(module := Regression(), loader(8, 2), verbose=False)
        module.rows.update(1)
        afterwards = int(module.rows.compute()), total()
        (fabric := L.Fabric(accelerator="cpu", strategy=ShardStrategy(2))).launch()
        under_fabric = total()
        fabric.strategy.teardown()
        return counting.totals, afterwards, under_fabric, total()

    def after_fabric(_):
        L.Fabric(accelerator="cpu", strategy=ShardStrategy(2)).launch()
        L.Fabric(accelerator="cpu", strategy=ddp(L.fabric.strategies.DDPStrategy)).launch()
        under_fabric = total()
        L.Fabric(accelerator="cpu", strategy=ShardStrategy(2)).launch()
        trainer = L.Trainer(strategy=ddp(L.pytorch.strategies.DDPStrategy), callbacks=[counting := Counting()], **QUIET)
        trainer.validate(Regression(), loader(8, 2), verbose=False)
        return under_fabric, counting.totals

    assert run(body, 4, backend="shm") == [((2, 4), (2, 4), 2, 4)] * 4
    assert run(after_fabric, 4, backend="shm") == [(4, (4, 4))] * 4


SCRIPT = """
import json, sys
sys.path[:0] = ["tests"]
from test_lightning import PLAN, QUIET, L, Regression, ShardStrategy, loader

trainer, module = L.Trainer(strategy=ShardStrategy(2, PLAN), devices=2, max_epochs=1, **QUIET), Regression()
trainer.fit(module, loader(13, 13))
trainer.save_checkpoint(sys.argv[1])
module.print("loss:", json.dumps(float(trainer.callback_metrics["loss"])))
"""


def test_lightning_starts_the_replicas(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python(tmp_path / "script.py", tmp_path / "ours.ckpt", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    trainer, module = L.Trainer(max_epochs=1, **QUIET), Regression()
    trainer.fit(module, loader(13, 13))
    assert json.loads(done.stdout.partition("loss:")[2]) == pytest.approx(float(trainer.callback_metrics["loss"]))
    assert_close(torch.load(tmp_path / "ours.ckpt")["state_dict"], module.state_dict())

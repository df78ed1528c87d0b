"""One accelerate loop with `ps.hf.Accelerator`, against plain accelerate with the dense model.

There a data axis is real DDP in the slow tests, and one process with the whole batch in the quick ones.
"""

import json
import os

import pytest
import torch
from harness import poptorch_for, run, torchrun
from hf_models import Causal, tiny, transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import poptorch_shard as ps

accelerate = pytest.importorskip("accelerate")

NAMES = ("data", "tensor")
IDS = torch.randint(3, 37, (13, 5), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]
PADDED = [{**row, "labels": row["labels"].masked_fill(torch.arange(5) < i % 4, -100)} for i, row in enumerate(ROWS)]


def reset():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    reset()
    yield
    reset()


def mesh_of(shape):
    return ps.Mesh.from_shape(shape, NAMES)


def llama(dtype=torch.float64, **options):
    torch.manual_seed(0)
    return tiny("llama", **options).to(dtype)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def prepared(accelerator, model, rows, batch_size, kind=torch.optim.SGD, rate=0.1, steps=12):
    optimizer = kind(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps / accelerator.num_processes)
    shuffling = {} if isinstance(rows, Stream) else {"shuffle": True, "generator": torch.Generator().manual_seed(3)}
    return accelerator.prepare(model, optimizer, DataLoader(rows, batch_size, **shuffling), schedule)


def epoch(accelerator, model, optimizer, loader, schedule):
    log = []
    model.train()
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_(model.parameters(), 0.7) if accelerator.sync_gradients else 0
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        log.append([float(accelerator.reduce(loss.detach(), "mean")), float(norm), schedule.get_last_lr()[0]])
    return log


@torch.no_grad()
def predictions(accelerator, model, rows, batch_size):
    tensors, items = [], []
    for batch in accelerator.prepare(DataLoader(rows, batch_size)):
        tensors.append(accelerator.gather_for_metrics({"logits": model.eval()(**batch).logits})["logits"])
        items += accelerator.gather_for_metrics(batch["input_ids"].tolist())
    return torch.cat(tensors), items


def outcome(accelerator, model, rows, batch_size, evaluated=ROWS[:7]):
    parts = prepared(accelerator, model, rows, batch_size)
    log = epoch(accelerator, *parts) + epoch(accelerator, *parts)
    return log, predictions(accelerator, parts[0], evaluated, batch_size), dict(accelerator.get_state_dict(parts[0]))


def assert_agree(results, expected):
    assert_close(results, [expected] * len(results), rtol=2e-5, atol=2e-6)  # transformers' losses are float32


@pytest.mark.parametrize(
    ("shape", "kind"), [((2, 2), list), ((3, 1), Stream), pytest.param((1, 3), Stream, marks=pytest.mark.slow)]
)
def test_a_loop_gives_the_results_of_one_process(shape, kind):
    """Three batches leave one over after accumulation. The 7 rows that are evaluated leave some replicas none."""
    rows = kind((ROWS + ROWS)[:18])

    def body(_):
        accelerator = ps.hf.Accelerator(mesh_of(shape), gradient_accumulation_steps=2)
        model = llama()
        result = outcome(accelerator, model, rows, 6 // shape[0], kind(ROWS[:7]))
        assert isinstance(model.lm_head.weight, ps.SplitTensor) == (shape[1] > 1)
        return result

    results = run(body, shape[0] * shape[1])
    assert_agree(results, outcome(accelerate.Accelerator(gradient_accumulation_steps=2), llama(), rows, 6))


def under_ddp(group, function, **options):
    """Plain accelerate finds its processes in these variables."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": group.rank, "WORLD_SIZE": group.size, "MASTER_PORT": 0}.items():
            patch.setenv(name, str(value))
            patch.setenv(f"LOCAL_{name}", str(value))
        reset()
        try:
            accelerator = accelerate.Accelerator(cpu=True, **options)
            assert accelerator.num_processes == group.size
            return function(accelerator)
        finally:
            reset()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["tensor", "data", "fully_shard", "split_batches"])
def test_a_loop_gives_the_results_of_ddp(how):
    """With padded labels, and a last round that accelerate fills up."""
    options = {"gradient_accumulation_steps": 2}
    options["dataloader_config"] = accelerate.DataLoaderConfiguration(split_batches=how == "split_batches")

    def body(_):
        reset()
        mesh, model = ps.Mesh.from_shape((2,), "data") if how == "data" else mesh_of((2, 2)), llama()
        if how == "fully_shard":
            ps.fully_shard(ps.parallelize(model, mesh), mesh)
        return outcome(ps.hf.Accelerator(mesh, **options), model, PADDED, 2)

    def dense(group):
        return under_ddp(group, lambda accelerator: outcome(accelerator, llama(), PADDED, 2), **options)

    assert_agree(run(body, 2 if how == "data" else 4, backend="shm"), run(dense, 2, backend="shm")[0])


@pytest.mark.slow
def test_buffers_follow_the_first_data_replica_as_with_ddp():
    def trained(accelerator, shard=lambda model: model):
        torch.manual_seed(0)
        model = shard(nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(IDS.double(), 3))
        for x in loader:
            accelerator.backward(model(x).square().mean())
            optimizer.step()
        return model.eval()(IDS.double()).detach()

    def body(_):
        reset()
        mesh = mesh_of((2, 2))
        return trained(ps.hf.Accelerator(mesh), lambda model: ps.parallelize(model, mesh, example_inputs=IDS.double()))

    assert_agree(run(body, 4, backend="shm"), run(under_ddp, 2, trained, backend="shm")[0])


@pytest.mark.slow
def test_mixed_precision():
    def losses(accelerator, batch_size):
        parts = prepared(accelerator, model := llama(torch.float32), ROWS[:12], batch_size)
        seen = set()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: seen.add(y.dtype))
        log = epoch(accelerator, *parts)
        assert seen == {torch.bfloat16}
        return log

    results = run(lambda _: losses(ps.hf.Accelerator(mesh_of((2, 2)), mixed_precision="bf16"), 2), 4)
    assert_close(results, [losses(accelerate.Accelerator(mixed_precision="bf16"), 4)] * 4, rtol=0.02, atol=0)  # 8 bits


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 1), (1, 2)])
def test_fp16_on_gpus(shape, tmp_path):
    def body(_):
        reset()
        accelerator = ps.hf.Accelerator(ps.Mesh.from_shape(shape, NAMES, "cuda"), mixed_precision="fp16")
        accelerator.scaler = torch.amp.GradScaler("cuda", 64)  # which skips no step
        parts = prepared(accelerator, llama(torch.float32), ROWS[:12], 4 // shape[0])
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert parts[0].device == accelerator.device == torch.device("cuda", torch.cuda.current_device())
        return epoch(accelerator, *parts)

    plain = accelerate.Accelerator(cpu=True)
    expected = epoch(plain, *prepared(plain, llama(torch.float32), ROWS[:12], 4))
    assert_close(run(body, 2, backend="nccl"), [expected] * 2, rtol=0.01, atol=0)  # 11 bits


def test_an_overflow_in_one_shard_makes_all_replicas_skip_the_step():
    def body(group):
        accelerator = ps.hf.Accelerator(mesh_of((2, 2)))
        accelerator.scaler = torch.amp.GradScaler("cpu")  # as for fp16, which accelerate has only on GPUs
        model, optimizer, loader, schedule = prepared(accelerator, llama(torch.float32), ROWS[:8], 2)
        skipped = []
        for index, batch in enumerate(loader):
            factor = torch.inf if (index, group.rank) == (0, 3) else 1
            with model.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad, factor=factor: grad * factor):
                accelerator.backward(model(**batch).loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            skipped.append(accelerator.optimizer_step_was_skipped)
        return skipped, accelerator.scaler.get_scale(), schedule.scheduler.last_epoch

    assert run(body, 4) == [([True, False], 2.0**15, 2)] * 4


class Average:
    """A user's own state, with split tensors in it."""

    def __init__(self, model):
        self.weight = model.lm_head.weight.detach().clone()

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight.copy_(state["weight"])


def resumable(shape, folder, resumes, safe=True, fully=False, **config):
    """The second epoch, from the middle of the first. The whole batch is always 6 rows."""
    accelerator, model = ps.hf.Accelerator(mesh_of(shape)) if shape else accelerate.Accelerator(), llama(**config)
    if fully:
        ps.fully_shard(ps.parallelize(model, mesh_of(shape)), mesh_of(shape))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)  # or it would blow up rounding in tiny gradients
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    accelerator.step_scheduler_with_optimizer = False
    loader = DataLoader(ROWS[:12], 6 // accelerator.num_processes)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    accelerator.register_for_checkpointing(average := Average(llama() if fully else model))
    if resumes:
        accelerator.load_state(folder)
    else:
        epoch(accelerator, model, optimizer, [next(iter(loader))], schedule)
        average.weight.mul_(3)
        accelerator.save_state(folder, safe_serialization=safe)
    log = epoch(accelerator, model, optimizer, accelerator.skip_first_batches(loader, 1), schedule)
    log += epoch(accelerator, model, optimizer, loader, schedule)
    return log, average.weight.sum().item(), dict(accelerator.get_state_dict(model))


@pytest.mark.parametrize("safe", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_state_resumes_on_another_mesh_and_from_or_by_plain_accelerate(safe, tmp_path):
    ours, plain = tmp_path / "ours", tmp_path / "plain"
    expected = resumable(None, plain, False, safe)
    results = run(lambda _: resumable((1, 2), ours, False, safe), 2)
    assert sorted(os.listdir(ours)) == sorted(os.listdir(plain))
    results += run(lambda _: resumable((3, 1), ours, True), 3) + run(lambda _: resumable((1, 3), plain, True), 3)
    assert_agree([*results, resumable(None, ours, True)], expected)


@pytest.mark.slow
def test_a_state_resumes_bit_for_bit_with_dropout(tmp_path):
    def body(_, resumes):
        return resumable((2, 2), tmp_path, resumes, attention_dropout=0.3)

    assert_close(run(body, 4, False), run(body, 4, True), rtol=0, atol=0)


@pytest.mark.slow
def test_a_state_resumes_under_fully_shard(tmp_path):
    def body(_, shape, resumes):
        reset()
        return resumable(shape, tmp_path / "ours", resumes, fully=True)

    results = run(body, 4, (2, 2), False, backend="shm") + run(body, 2, (2, 1), True, backend="shm")
    results += run(body, 4, (2, 2), True, backend="shm")
    assert_agree(results, resumable(None, tmp_path / "plain", False))


@pytest.mark.slow
def test_qlora_with_a_late_adapter_trains_as_the_dense_model_and_resumes(tmp_path):
    pytest.importorskip("bitsandbytes")
    from lora_models import config, peft

    tiny("llama", hidden_size=64, intermediate_size=128, head_dim=32).save_pretrained(tmp_path / "base")
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}

    def trained(group, resumes=False):
        if group is None:
            accelerator, model = accelerate.Accelerator(), Causal.from_pretrained(tmp_path / "base", **options)
        else:
            accelerator = ps.hf.Accelerator(mesh := mesh_of((-1, 2)))
            model = ps.hf.from_pretrained(Causal, tmp_path / "base", mesh, **options)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        parts = accelerator.prepare(model, optimizer, DataLoader(ROWS[:8], 4 // accelerator.num_processes), schedule)
        if resumes:
            accelerator.load_state(tmp_path / "state")
        else:
            epoch(accelerator, *parts)
            accelerator.save_state(tmp_path / ("state" if group else "plain"))
        return epoch(accelerator, *parts)

    assert_close(run(trained, 4) + run(trained, 2, True), [trained(None)] * 6, rtol=1e-4, atol=1e-4)


def test_automatic_names_and_other_files(tmp_path):
    def body(_):
        project = accelerate.utils.ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        accelerator = ps.hf.Accelerator(mesh_of((2, 2)), project_config=project)
        model = accelerator.prepare(llama())
        for _ in range(3):
            accelerator.save_state()
        accelerator.load_state()
        project.iteration = 2
        with pytest.raises(ps.ShardError, match="checkpoint_2: it exists already"):
            accelerator.save_state()
        accelerator.save_model(model, tmp_path / "model")
        accelerator.save(model.state_dict(), tmp_path / "weights.pt")

    run(body, 4)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_1", "checkpoint_2"]
    accelerate.Accelerator().save_model(llama(), tmp_path / "plain")
    assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("model", "plain")), rtol=0, atol=0)
    assert_close(torch.load(tmp_path / "weights.pt"), llama().state_dict(), rtol=0, atol=0)


def test_no_file_is_silently_left_out_on_a_mesh_that_begins_with_another_replica(tmp_path):
    def body(_):
        accelerator = ps.hf.Accelerator(ps.Mesh([1, 0]))
        calls = {"save": ({"step": 1},), "save_model": (nn.Linear(2, 3),), "save_state": ()}
        for name, args in calls.items():
            with pytest.raises(ps.ShardError, match="writes files only on replica 0"):
                getattr(accelerator, name)(*args, tmp_path / name)

    run(body, 2)
    assert not os.listdir(tmp_path)


def test_the_helpers_count_data_replicas_and_have_one_main_process(capsys):
    def body(group):
        tracked = []

        class Tracker(accelerate.tracking.GeneralTracker):
            name, requires_logging_directory, tracker = "list", False, None

            def log(self, values, step):
                tracked.append(values)

        accelerator = ps.hf.Accelerator(mesh_of((2, 2)), log_with=Tracker())
        index = accelerator.process_index
        with accelerator.main_process_first():
            print(f"in {group.rank}")
        accelerator.print("once")
        accelerator.init_trackers("run")
        accelerator.log({"loss": 1})
        accelerator.end_training()
        if group.rank == 3:
            accelerator.set_trigger()
        assert [accelerator.check_trigger(), accelerator.check_trigger()] == [True, False]
        own = torch.ones(1, 1 + index)
        assert accelerator.gather(accelerator.pad_across_processes(own, 1, 7, True)).tolist() == [[7, 1], [1, 1]]
        assert accelerator.reduce(own.sum()) == 3 and accelerator.gather(own.sum()).tolist() == [1, 2]
        with accelerator.split_between_processes(list("abc")) as share:
            ran = [each(lambda: True)() for each in (accelerator.on_main_process, accelerator.on_last_process)]
            return index, accelerator.num_processes, "".join(share), ran, len(tracked)

    assert run(body, 4) == [
        (0, 2, "ab", [True, None], 1),
        (0, 2, "ab", [None, None], 0),
        (1, 2, "c", [None, None], 0),
        (1, 2, "c", [None, True], 0),
    ]
    printed = capsys.readouterr().out
    assert printed.startswith("in 0") and printed.count("once") == 1


@pytest.mark.parametrize("seedable", [False, True])
def test_replicas_with_different_seeds_shuffle_alike(seedable):
    def body(group):
        torch.manual_seed(group.rank)
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
        loader = ps.hf.Accelerator(mesh_of((2, 2)), dataloader_config=config).prepare(DataLoader(range(12), 2, True))
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    a, b, c, d = run(body, 4)
    assert a == b and c == d and a[0] != a[1]
    assert sorted(a[0] + c[0]) == sorted(a[1] + c[1]) == list(range(12))


def test_a_scheduler_steps_once_for_each_data_replica_until_it_ends():
    def body(_):
        accelerator, schedulers = ps.hf.Accelerator(mesh_of((3, 1))), torch.optim.lr_scheduler
        first, second = (torch.optim.SGD(nn.Linear(1, 1).parameters(), 1) for _ in range(2))
        cycle = schedulers.OneCycleLR(first, 1, total_steps=5)
        chain = schedulers.ChainedScheduler([schedulers.ExponentialLR(second, 0.5)])
        for each in accelerator.prepare(first, second, cycle, chain) * 2:
            each.step()
        return cycle.last_epoch, chain.get_last_lr()

    assert run(body, 3) == [(5, [0.5**6])] * 3


def test_a_stream_of_whole_batches():
    def body(_):
        accelerator = ps.hf.Accelerator(ps.Mesh.from_shape((2,), "data"))
        loader = accelerator.prepare(DataLoader(Stream(IDS.split(3)), batch_size=None))
        return torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])

    assert_close(run(body, 2), [IDS] * 2)


def test_gradients_are_averaged_once_for_each_step():
    def body(_):
        accelerator = ps.hf.Accelerator(mesh_of((2, 1)))
        model = accelerator.prepare(nn.Linear(5, 1))
        with ps.collectives.record() as calls, accelerator.no_sync(model):
            accelerator.backward(model(IDS[accelerator.process_index].float()).sum())
        accelerator.backward(model(torch.ones(5)).sum())
        assert not calls
        return model.weight.grad[0]

    assert_close(run(body, 2), [IDS[:2].float().mean(0) + 1] * 2)


def test_what_cannot_work_is_refused():
    def body(group):
        mesh = mesh_of((2, 1))
        dispatching = accelerate.DataLoaderConfiguration(dispatch_batches=True)
        for name, value in {"fsdp_plugin": object(), "rng_types": ["torch"], "dataloader_config": dispatching}.items():
            with pytest.raises(ps.ShardError, match=f"does not take {name.replace('dataloader_config', 'dispatch')}"):
                ps.hf.Accelerator(mesh, **{name: value})
        with pytest.raises(ps.ShardError, match=r"for a context axis, use ps\.hf\.Trainer"):
            ps.hf.Accelerator(ps.Mesh.from_shape((2, 1), ("context", "tensor")))
        with pytest.raises(ps.ShardError, match="example_inputs"):
            ps.hf.Accelerator(mesh_of((1, 2))).prepare(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)))
        accelerator, early = ps.hf.Accelerator(mesh_of((1, 2))), torch.optim.SGD((model := llama()).parameters(), 0.1)
        accelerator.prepare(model)
        with pytest.raises(ps.ShardError, match="to one call of prepare"):
            accelerator.prepare(early)
        accelerator = ps.hf.Accelerator(mesh)
        with pytest.raises(ps.ShardError, match="join_uneven_inputs needs DDP"):
            accelerator.join_uneven_inputs([])
        model = nn.Linear(5, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        model(IDS[group.rank].float()).sum().backward()  # in place of accelerator.backward
        with pytest.raises(ps.ShardError, match="the gradient of weight differs"):
            optimizer.step()

    run(body, 2)
    with poptorch_for("double"), pytest.raises(ps.ShardError, match="does not run on the IPU"):
        ps.hf.Accelerator(ps.Mesh.from_shape((2,), device_type="ipu"))


SCRIPT = """
import json, sys
sys.path[:0] = ["tests", "tests/hf"]
from test_hf_accelerator import ps, resumable

resumable((2, 1), sys.argv[1], False)
log, *_ = resumable((1, 2), sys.argv[1], True)
ps.hf.Accelerator(ps.Mesh.from_shape((-1,), device_type="cpu")).print("log:", json.dumps(log))
"""


@pytest.mark.slow
def test_under_torchrun_where_accelerate_sees_the_other_processes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = torchrun(2, tmp_path / "script.py", tmp_path / "ours", env={"ACCELERATE_USE_CPU": "true"})
    assert done.returncode == 0, done.stderr
    assert_agree([json.loads(done.stdout.partition("log:")[2])], resumable(None, tmp_path / "plain", False)[0])

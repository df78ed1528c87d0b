"""torch.distributed.checkpoint saves and reshards a sharded model and its optimizer, or is refused."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import run
from mixed_model import dense, inputs, sharded, stepped
from torch.testing import assert_close

import poptorch_shard as ps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
recent = pytest.mark.skipif(torch.__version__ < "2.9", reason="uses later parts of torch.distributed.checkpoint")


def plain_state(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def torchs_state(model, optimizer, **options):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=StateDictOptions(**options))))


def set_plain(model, optimizer, state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def set_torchs(model, optimizer, state, **options):
    import torch.distributed.checkpoint.state_dict as torchs

    options = torchs.StateDictOptions(**options)
    torchs.set_model_state_dict(model, state["model"], options=options)
    torchs.set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)


def after_two_steps():
    model = dense()
    stepped(model, stepped(model))
    return model.state_dict()


def save(state, path):
    dcp.save(state, checkpoint_id=path)


def save_async(state, path):
    dcp.async_save(state, checkpoint_id=path).result(60)


def save_async_with_a_writer(state, path):
    with torch.device("cpu"):
        dcp.async_save(state, storage_writer=dcp.FileSystemWriter(path)).result(60)


def save_in_another_process(state, path):
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    dcp.async_save(state, checkpoint_id=path, async_checkpointer_type=AsyncCheckpointerType.PROCESS).result(120)


@recent
@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "get", "put"),
    [
        (save, plain_state, set_plain),
        (save_async, torchs_state, set_torchs),
        (save_async_with_a_writer, plain_state, set_plain),
    ],
)
def test_training_resumes_at_any_count_and_in_the_dense_model(write, get, put, tmp_path):
    def first(_):
        model = sharded()
        write(get(model, stepped(model)), tmp_path)

    def resume(model):
        state = get(model, optimizer := stepped(model))
        dcp.load(state, checkpoint_id=tmp_path)
        put(model, optimizer, state)
        stepped(model, optimizer)
        return ps.full_state_dict(model)

    run(first, 3, backend="gloo")
    results = [resume(dense(1)), resume(sharded(1)), *run(lambda _: resume(sharded(1)), 2, backend="gloo")]
    assert_close(results, [after_two_steps()] * 4)


@recent
def test_dense_and_ipu_models_share_checkpoints(tmp_path):
    ipu, other = sharded(1, ps.Mesh([0, 1, 2], device_type="ipu")), dense(2)
    save(dense().state_dict(), tmp_path / "dense")
    dcp.load(ipu.state_dict(), checkpoint_id=tmp_path / "dense")
    save({"model": ipu}, tmp_path / "ipu")
    dcp.load({"model": other}, checkpoint_id=tmp_path / "ipu")
    assert_close([ps.full_state_dict(ipu), other.state_dict()], [dense().state_dict()] * 2, rtol=0, atol=0)


@recent
def test_each_replica_reads_its_own_boxes(tmp_path):
    def body(_):
        dcp.load({"model": (model := sharded(1))}, checkpoint_id=tmp_path, no_dist=True)
        return model(inputs())

    save({"model": dense()}, tmp_path)
    assert_close(run(body, 3), [dense()(inputs())] * 3)


@recent
@pytest.mark.slow
def test_full_state_dict_means_dense(tmp_path):
    def body(group):
        model, other = sharded(), sharded(1)
        state = torchs_state(model, stepped(model), full_state_dict=True, cpu_offload=True)
        optimizer = torch.optim.Adam(other.parameters())
        set_torchs(other, optimizer, state, full_state_dict=True, broadcast_from_rank0=True)
        stepped(other, optimizer)
        shards = {key: ps.to_local(value) for key, value in model.state_dict().items()}
        with pytest.raises(ps.ShardError, match="embed.weight .* one replica's shard"):
            set_torchs(model, optimizer, {"model": shards}, full_state_dict=True, broadcast_from_rank0=True)
        return ps.full_state_dict(other)

    assert_close(run(body, 2, backend="gloo"), [after_two_steps()] * 2)


@recent
@pytest.mark.slow
def test_factored_state_is_dense_and_a_writer_of_one_box_is_refused(tmp_path):
    def factored(layer):
        layer(torch.arange(3.0)).square().sum().backward()
        (optimizer := torch.optim.Adafactor(layer.parameters())).step()
        return optimizer.state_dict()["state"]

    def body(_):
        layer = ps.nn.ColumnParallelLinear.from_dense(whole, replication_factor=2, sections=(4, 4))
        save(factored(layer), tmp_path / "state")
        with pytest.raises(dcp.CheckpointException, match="only one of the parts of a fused weight"):
            dcp.save(layer.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))

    whole = torch.nn.Linear(3, 8)
    run(body, 2, backend="gloo")
    expected = factored(whole)
    loaded = {index: {name: torch.zeros_like(x) for name, x in fields.items()} for index, fields in expected.items()}
    dcp.load(loaded, checkpoint_id=tmp_path / "state")
    assert_close(loaded, expected)


@pytest.mark.skipif(torch.__version__ >= "2.5", reason="from then on it asks a tensor where it lies")
def test_older_torch_refuses_to_save_shards_and_loads_dense_weights(tmp_path):
    def body(_):
        model = sharded()
        for state in (model.state_dict(), stepped(model).state_dict()):
            with pytest.raises(dcp.CheckpointException, match=r"is split over replicas.*ps\.save"):
                dcp.save_state_dict(state, dcp.FileSystemWriter(tmp_path / "shards"))
        dcp.save_state_dict(dense().state_dict(), dcp.FileSystemWriter(tmp_path / "dense"))
        dcp.load_state_dict(model.state_dict(), dcp.FileSystemReader(tmp_path / "dense"))
        assert_close(ps.full_state_dict(model), dense().state_dict(), rtol=0, atol=0)

    run(body, 2, backend="gloo")


@recent
@pytest.mark.slow
def test_a_data_axis_and_a_saving_process(tmp_path):
    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        save_in_another_process(sharded(0, mesh).state_dict(), tmp_path)

    ps.run_replicas(body, 4, backend="gloo", timeout=150)
    dcp.load((model := dense(1)).state_dict(), checkpoint_id=tmp_path)
    assert_close(model(inputs()), dense()(inputs()), rtol=0, atol=0)

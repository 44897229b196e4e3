"""The Python side of weight sync. The C++ tests cover its behaviour under faults."""

import logging
import signal
import time
import weakref

import pytest
import torch
from jobs import forked
from loops import finish
from workers.ports import reserve_port

import regroup
from regroup.torch.weight_sync import Split, WeightReceiver, WeightSender


@pytest.fixture
def address():
    return f"127.0.0.1:{reserve_port()}"


@pytest.fixture
def job():
    alone = regroup.Job.join(regroup.Options())
    yield alone
    alone.finish()


def network(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(7, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 7)
    )
    model[2].weight = model[0].weight
    model(torch.arange(5))
    return model


def test_a_module_follows_a_wrapped_one_wherever_its_tensors_move(job, address):
    theirs, ours = torch.nn.ModuleDict({"module": network(1)}), network(2)
    sender = WeightSender(theirs, job=job, address=address)
    with sender, WeightReceiver(ours, address=address) as receiver:
        assert receiver.version is None and not receiver.update()
        for version in (1, 2):
            for model in (theirs, ours):
                for parameter in model.parameters():
                    parameter.data = parameter.data + 1
            sender.publish(version)
            assert receiver.fetch(float("inf")) == version != receiver.version
            assert receiver.update() and receiver.version == version
            torch.testing.assert_close(
                ours.state_dict(), theirs["module"].state_dict(), rtol=0, atol=0
            )
            assert sender.await_receivers(1, 60) == 1
    with pytest.raises(regroup.UsageError, match="closed"):
        receiver.update()


def test_tensors_of_any_type_are_split_fused_and_renumbered(job, address):
    qkv = torch.arange(24.0).view(12, 2)
    chunks = [
        {"layers.0.qkv": qkv * 0},
        {
            "layers.0.qkv": qkv,
            "transposed": torch.arange(14, dtype=torch.int16).view(7, 2).T,
            "fp8": torch.arange(6.0).to(torch.float8_e4m3fn),
            "empty": torch.empty(0, 3),
        },
    ]
    ours = {
        "layers.0.qkv": torch.zeros(6, 2),
        "transposed": torch.zeros(2, 3, dtype=torch.int16),
        "fp8": torch.zeros(2, dtype=torch.float8_e4m3fn),
        "empty": torch.empty(0, 3),
    }
    splits = {
        "*.qkv": Split(0, sections=(4, 1, 1)),
        "transposed": Split(1, size=7),
        "fp8": Split(0, size=6, ranges=[(5, 6), (1, 2)]),
    }
    sender = WeightSender(chunks, job=job, address=address)
    sender.publish(1)
    receiver = WeightReceiver(ours, splits=splits, tp_rank=1, tp=2, first_layer=1, address=address)
    assert receiver.update(60)
    assert torch.equal(ours["layers.0.qkv"], qkv[[4, 5, 6, 7, 9, 11]])
    assert torch.equal(ours["transposed"], chunks[1]["transposed"][:, 4:])
    assert ours["fp8"].float().tolist() == [5, 1]

    old = weakref.ref(ours["fp8"].untyped_storage())
    ours["fp8"] = torch.zeros(3)
    assert old() is None
    with pytest.raises(regroup.UsageError, match="another shape: fp8"):
        receiver.update()


def test_all_mistakes_are_listed(job, address):
    bad = {"a": torch.zeros(2, 2).T[:, :1].expand(2, 2), "b": torch.zeros(3), "c": torch.zeros(3)}
    with pytest.raises(regroup.UsageError, match="(?s)contiguous.*b: it has no axis.*c: 3 cannot"):
        WeightReceiver(bad, splits={"b": Split(1), "c": Split(0, sections=(1, 1))}, address=address)

    sender = WeightSender({"w": torch.ones(4)}, job=job, address=address)
    sender.publish(1)
    receiver = WeightReceiver({"w": torch.zeros(5), "v": torch.zeros(1)}, address=address)
    with pytest.raises(regroup.UsageError, match="(?s)misshapen: w.*missing: v"):
        receiver.update(60)


def test_a_parameter_whose_split_is_not_given_is_refused(tmp_path, address):
    def program():
        torch.distributed.init_process_group("regroup")
        job = regroup.torch.job()
        job.set_mesh(regroup.MeshShape(tp=2))
        model, tp_rank = network(1), job.mesh.coordinates(job.rank).tp
        model[1].running_mean += job.rank
        model[1].weight.data += 1e-6 * tp_rank
        model[2].bias.data += tp_rank
        sender = WeightSender(model, address=address)
        with sender, pytest.raises(regroup.UsageError, match="splits: 2.bias$"):
            sender.publish(1)
        with WeightSender(model, splits={"2.bias": Split(0)}, address=address) as sender:
            sender.publish(1)

    assert len(finish(tmp_path, program, 4).results) == 4


def test_a_gloo_replica_of_dtensors_follows_a_trainer_through_a_kill(tmp_path, address):
    outcomes = forked(tmp_path, "syncing.py", variables={"ADDRESS": address})
    assert outcomes == {"trainer": [0, -signal.SIGKILL, 0, 0], "replica": 0}


def test_the_trainer_logs_a_receivers_complaint_to_a_python_logger(job, address, caplog):
    regroup.log_to(logging.getLogger("ours"))
    sender = WeightSender({"w": torch.ones(4)}, job=job, address=address)
    sender.publish(1)
    with pytest.raises(regroup.UsageError):
        WeightReceiver({"100%": torch.zeros(1)}, address=address).update(60)
    deadline = time.monotonic() + 60
    while "missing: 100%" not in caplog.text and time.monotonic() < deadline:
        time.sleep(0.01)
    regroup.log_to(None)
    line = "a receiver says:   missing: 100%: the trainer has no such weight"
    assert ("ours", logging.WARNING, line) in caplog.record_tuples

"""The corners of torch.distributed that scripts written for Gloo rely on."""

import logging
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from forked_jobs import may_die
from loops import (
    adam,
    assert_all_close,
    finish,
    loss_of,
    make_net,
    ordinary_step,
    refusal,
    replaced,
    samples,
    start,
    train_alone,
    weights,
)
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel as DDP

import regroup
from regroup.torch import _compat


def on_each(folder, world, work, *faults, **settings):
    """Runs `work(rank)` in a job with no Training, and gives the results by rank."""

    def program():
        dist.init_process_group("regroup")
        return dist.get_rank(), work(dist.get_rank())

    results = finish(folder, program, world, list(faults), **settings).results
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]


@pytest.mark.parametrize("transport", ["auto", "ucx"])
@pytest.mark.parametrize("length", [0, 3, 1 << 20])
def test_messages_match_by_tag(tmp_path, length, transport):
    def work(rank):
        boxes = {tag: torch.zeros(length) for tag in (7, 0, 5)}
        receives = [dist.irecv(box, 1 - rank, tag=tag) for tag, box in boxes.items()]
        for tag in (5, 7, 0):  # Both ranks block here, so receives must go on in the background.
            dist.send(torch.full([length], tag + 1.0), 1 - rank, tag=tag)
        for each in receives:
            each.wait()
        return all(box.eq(tag + 1).all() for tag, box in boxes.items())

    assert on_each(tmp_path, 2, work, variables={"REGROUP_TRANSPORT": transport}) == [True] * 2


@pytest.mark.parametrize("transport", ["auto", "ucx"])
@pytest.mark.parametrize("tag", [0, 4])
def test_a_receive_from_any_source_takes_each_senders_messages_in_order(tmp_path, tag, transport):
    def work(rank):
        if rank != 0:
            return [dist.send(torch.tensor([rank, n]), 0, tag=tag) for n in range(3)]
        boxes = [torch.zeros(2, 2, dtype=torch.int64)[:, 0] for _ in range(6)]
        return [(dist.recv(box, tag=tag), *box.tolist()) for box in boxes]

    got = on_each(tmp_path, 3, work, variables={"REGROUP_TRANSPORT": transport})[0]
    assert sorted(got, key=lambda each: each[0]) == [(r, r, n) for r in (1, 2) for n in range(3)]


def test_a_tagged_message_of_another_size_is_refused(tmp_path):
    def work(rank):
        if rank == 0:
            return dist.send(torch.zeros(3), 1, tag=1)
        with pytest.raises(regroup.UsageError, match="12 bytes, and the tensor 8"):
            dist.recv(torch.zeros(2), 0, tag=1)
        return True

    assert on_each(tmp_path, 2, work)[1]


def test_tagged_messages_survive_a_kill_and_are_replayed_at_start_up(tmp_path):
    def program():
        training, rank = start(), dist.get_rank()
        total = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        total.weight.zero_()
        training.protect(total)
        greeting, source = torch.tensor([os.getpid()]), 0
        if rank == 0:
            dist.send(torch.tensor([41]), 1, tag=9)
            dist.send(torch.tensor([42]), 1)
        else:
            source = dist.recv(greeting, tag=9)
            assert (source, greeting.item()) == (0, 41)
            dist.recv(greeting, 0)
            assert greeting.item() == 42

        def train(step):
            box = torch.zeros(1)
            sent = dist.isend(torch.tensor([1.0 * step.number]), 1 - rank, tag=2)
            may_die(f"{rank} in {step.number}")
            dist.recv(box, tag=2)
            sent.wait()
            step.commit()
            total.weight += box

        training.run(5, train)
        return total.weight.item()

    assert replaced(tmp_path, program, 2, "die@1 in 3").results == [15, 15]


def test_the_store_is_shared_and_outlives_rank_0(tmp_path):
    def program():
        training = start()
        store = dist.distributed_c10d._get_default_store()

        def fill():
            store.add("count", 2)
            store.append("text", "ab")
            store.compare_set("first", "", "won")
            store.set(f"rank {dist.get_rank()}", b"\0\xff")
            store.wait(["rank 0", "rank 1"])

        training.once(fill)
        training.run(4, lambda step: may_die(f"{dist.get_rank()} in {step.number}"))
        with pytest.raises(dist.DistStoreError, match="absent"):
            store.wait(["absent"], timedelta(milliseconds=20))
        values = [store.get(key) for key in ("count", "text", "first", "rank 0")]
        return values, store.num_keys(), store.check(["absent"]), store.delete_key("absent")

    wanted = ([b"4", b"abab", b"won", b"\0\xff"], 5, False, False)
    assert replaced(tmp_path, program, 2, "die@0 in 3").results == [wanted] * 2


def test_the_store_outlives_the_coordinator(tmp_path):
    def work(rank):
        os.environ["REGROUP_CHECKPOINT_DIR"] = str(tmp_path / "saved")
        url = f"file://{tmp_path}/meeting"
        dist.init_process_group("regroup", init_method=url, rank=rank, world_size=3)
        store, job = dist.distributed_c10d._get_default_store(), regroup.torch.job()
        store.add("count", 1)
        with pytest.raises(regroup.StepAborted):
            dist.barrier()
            if rank == 0:  # Its process holds the coordinator.
                os._exit(0)
            dist.barrier()
        job.recover()
        store.add("count", 10)
        dist.barrier()
        assert (store.get("count"), dist.get_world_size()) == (b"23", 2)

    torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")


def test_monitored_barrier_names_the_missing_ranks_and_is_no_fault(tmp_path):
    def work(rank):
        for _ in range(3):
            dist.monitored_barrier(timeout=timedelta(seconds=30))
        message = ""
        if rank < 2:
            with pytest.raises(RuntimeError) as error:
                dist.monitored_barrier(timeout=timedelta(seconds=2), wait_all_ranks=True)
            message = str(error.value)
        dist.barrier()
        return message

    for message in on_each(tmp_path, 4, work)[:2]:
        assert "2, 3 failed to pass monitoredBarrier" in message


def test_a_groups_timeout_ends_its_wait(tmp_path):
    def work(rank):
        group = dist.new_group(timeout=timedelta(milliseconds=200))
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            with pytest.raises(regroup.StepAborted, match="timeout of 200 ms"):
                dist.barrier(group)
            store.set("gave up", "yes")
        return store.get("gave up") == b"yes"

    assert on_each(tmp_path, 2, work) == [True] * 2


def test_a_wait_with_a_timeout_can_be_repeated(tmp_path):
    def work(rank):
        store, total = dist.distributed_c10d._get_default_store(), torch.ones(1)
        if rank == 1:
            store.wait(["gave up"])
        handle = dist.all_reduce(total, async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                handle.wait(timedelta(milliseconds=10))
            store.set("gave up", "")
        handle.wait()
        return total.item()

    assert on_each(tmp_path, 2, work) == [2, 2]


def test_only_the_members_make_a_local_group(tmp_path):
    def work(rank):
        totals = []
        for ranks in ([0, 1], [1, 2], [0, 1]):
            if rank in ranks:
                totals.append(torch.tensor(rank))
                group = dist.new_group(ranks, use_local_synchronization=True)
                group.allreduce(totals[-1]).wait()
        totals.append(torch.tensor(1))
        dist.all_reduce(totals[-1], group=dist.new_group())
        return [each.item() for each in totals]

    assert on_each(tmp_path, 3, work) == [[1, 1, 3], [1, 3, 1, 3], [3, 3]]


@pytest.mark.parametrize("way", ["file", "store"])
def test_ranks_meet_with_no_launcher(tmp_path, way):
    def join(rank):
        path = tmp_path / "meeting"
        place = {"init_method": f"file://{path}"}
        if way == "store":
            place = {"store": dist.FileStore(str(path), 2)}
        dist.init_process_group("regroup", rank=rank, world_size=2, **place)
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        assert total == 3

    torch.multiprocessing.start_processes(join, nprocs=2, start_method="fork")


def test_a_size_that_contradicts_the_launcher_is_refused(tmp_path):
    log = refusal(tmp_path, lambda: dist.init_process_group("regroup", rank=0, world_size=1), 2)
    assert "world_size=1" in log


@pytest.mark.parametrize("divides_by_all", [True, False])
def test_ddp_join_with_uneven_inputs(tmp_path, divides_by_all):
    def work(rank):
        model = DDP(make_net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join(divide_by_initial_world_size=divides_by_all):
            for number in range(2 + rank):
                optimizer.zero_grad()
                loss_of(model, 2 * number + rank).backward()
                optimizer.step()
        return weights(model)

    net = make_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for ids in ([0, 1], [2, 3], [5]):
        optimizer.zero_grad()
        (sum(loss_of(net, id) for id in ids) / (2 if divides_by_all else len(ids))).backward()
        optimizer.step()
    torch.testing.assert_close(on_each(tmp_path, 2, work), [weights(net)] * 2)


def test_compiled_functional_collectives(tmp_path):
    def work(rank):
        @torch.compile(backend="aot_eager", fullgraph=True)
        def mix(x):
            everyone = functional.all_gather_tensor(x, 0, dist.group.WORLD)
            own = functional.reduce_scatter_tensor(everyone, "sum", 0, dist.group.WORLD)
            return functional.all_reduce(own, "max", dist.group.WORLD) + 1

        return mix(torch.tensor([rank + 1.0])).item()

    assert on_each(tmp_path, 2, work) == [5, 5]


def test_compiled_ddp_survives_a_kill(tmp_path):
    def program():
        training, net = start(), make_net()
        model, optimizer = torch.compile(DDP(net), backend="aot_eager"), adam(net.parameters())
        training.protect(model, optimizer)
        training.run(5, ordinary_step(model, optimizer))
        return weights(net)

    net = make_net()
    wanted = weights(train_alone(net, [adam(net.parameters())], range(1, 6), 2))
    assert_all_close(replaced(tmp_path, program, 2, "kill@rank=1,step=3"), wanted)


def test_a_background_save_runs_beside_the_training(tmp_path):
    def program():
        training, net = start(), make_net()
        model, optimizer, saves = DDP(net), adam(net.parameters()), []
        training.protect(model, optimizer)
        training.run(2, ordinary_step(model, optimizer))
        training.once(lambda: saves.append(dcp.async_save(net.state_dict(), checkpoint_id="two")))
        training.run(12, ordinary_step(model, optimizer))
        saves[0].result()
        loaded = make_net().state_dict()
        training.once(lambda: dcp.load(loaded, checkpoint_id="two"))
        return list(loaded.values())

    net = make_net()
    wanted = weights(train_alone(net, [adam(net.parameters())], range(1, 3), 2))
    assert_all_close(finish(tmp_path, program, 2), wanted)


def test_the_profiler_sees_collectives(backend):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3), async_op=True).wait()
        dist.barrier()
    ours = [each for each in profile.events() if each.name.startswith("regroup:")]
    assert [(each.name, each.input_shapes) for each in ours] == [
        ("regroup:all_reduce", [[2, 3]]),
        ("regroup:barrier", []),
    ]


def test_the_profiler_works_in_the_fork_of_a_process_that_has_profiled(tmp_path):
    def program():
        dist.init_process_group("regroup")
        with torch.profiler.profile() as profile:
            dist.barrier()
        return [each.name for each in profile.events() if each.name.startswith("regroup:")]

    with torch.profiler.profile():
        _compat.begin_profiler_event("before the fork", [])()
    assert finish(tmp_path, program, 2).results == [["regroup:barrier"]] * 2


@pytest.mark.parametrize("kind", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
@pytest.mark.parametrize("fault", ["kill@rank=1,step=3", "abort@rank=0,step=3"])
def test_a_pipeline_goes_on_after_a_recovery(tmp_path, kind, fault):
    count = 4 if "Interleaved" in kind else 2

    def layers():
        torch.manual_seed(0)
        return [nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(count)]

    def program():
        dist.init_process_group("regroup")
        logging.getLogger(pipelining.schedules.__name__).disabled = True  # It prints each fault.
        regroup.torch.job().set_mesh(regroup.MeshShape(pp=2))
        training, group = regroup.torch.Training(), regroup.torch.group("pp")
        own = dict(list(enumerate(layers()))[group.rank() :: 2])
        cpu, model = torch.device("cpu"), nn.ModuleList(own.values())
        stages = [pipelining.PipelineStage(m, i, count, cpu, group=group) for i, m in own.items()]
        schedule = getattr(pipelining, kind)(stages if count > 2 else stages[0], 2, nn.MSELoss())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)

        def train(step):
            x = samples(step.number)
            schedule.step(x) if group.rank() == 0 else schedule.step(target=x.square())
            optimizer.step()
            optimizer.zero_grad()

        training.run(5, train)
        return group.rank(), weights(model)

    wanted = layers()
    optimizer = adam(nn.Sequential(*wanted).parameters())
    for number in range(1, 6):
        nn.MSELoss()(nn.Sequential(*wanted)(samples(number)), samples(number).square()).backward()
        optimizer.step()
        optimizer.zero_grad()
    outcome = finish(tmp_path, program, 4, [fault], strategies="retry,recover", restarts=1)
    assert len(outcome.results) == 4
    for stage, got in outcome.results:
        torch.testing.assert_close(got, weights(nn.ModuleList(wanted[stage::2])))


def test_a_pytorch_that_could_not_recover_is_refused_before_any_fault(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        del DDP._remove_autograd_hooks
        training.protect(model, optimizer)
        training.run(1, ordinary_step(model, optimizer))

    assert f"could not recover with PyTorch {torch.__version__}" in refusal(tmp_path, program, 2)

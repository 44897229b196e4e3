"""The binding of the C++ API, without PyTorch. Ranks are threads, so calls must release the GIL."""

import ast
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from jobs import ROOT, WORKERS, launch
from workers.ports import reserve_port

import regroup
from regroup import Job, Protection, ReduceOp, ShardedState, StepAborted, Terminated, UsageError


@pytest.fixture
def job():
    with Job.join() as alone:
        yield alone


def on_ranks(count, program):
    master = f"127.0.0.1:{reserve_port()}"

    def member(rank):
        options = regroup.Options()
        options.master, options.rank, options.world_size = master, rank, count
        options.op_timeout = options.join_timeout = timedelta(seconds=60)
        with Job.join(options) as job:
            return program(job)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(member, range(count)))


def test_the_checks_of_a_job_that_has_ended_are_refused_and_not_read():
    with Job.join() as alone:
        checks = alone.checks()
        assert checks.shift == 0
    with pytest.raises(UsageError, match="has left its job"):
        checks.note_own_non_finite()


def test_operations():
    def program(job):
        world, rank = job.world(), job.rank
        own, other = np.full(2, rank + 1.0), np.zeros(2)
        whole = np.zeros(4)
        world.all_reduce(own, other, op=ReduceOp.max)
        assert other.tolist() == [2, 2]
        world.gather(own, whole if rank == 1 else None, 1)
        world.broadcast(whole, 1)
        assert whole.tolist() == [1, 1, 2, 2]
        part = np.zeros(1 + 2 * rank)
        world.reduce_scatter(whole, part, [1, 3])
        world.all_gather(part, whole, [1, 3])
        assert whole.tolist() == [2, 2, 4, 4]
        work = world.batch().send(own.copy(), 1 - rank).recv(other, 1 - rank).barrier().start()
        work.wait()
        assert work.done() and other.tolist() == [2 - rank] * 2

        assert world.all_gather_bytes(b"\0" * rank) == [b"", b"\0"]
        assert world.gather_bytes(b"\xff", 0) == [[b"\xff"] * 2, []][rank]
        assert world.scatter_bytes([b"a", b"bb"], 0) == [b"a", b"bb"][rank]
        assert world.broadcast_bytes(bytes([rank]), 1) == b"\1"
        return world.send_bytes(b"hello", 1) if rank == 0 else world.recv_bytes(0)

    assert on_ranks(2, program) == [None, b"hello"]


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (np.zeros((4, 4))[:, ::2], "contiguous"),
        (np.zeros((2, 3)).T, "contiguous"),
        (np.zeros(2, np.int16), "must be float32"),
        (b"constant", "read-only"),
        ([1.0, 2.0], "this list does not"),
    ],
)
def test_refuses_what_it_would_have_to_copy(job, array, complaint):
    with pytest.raises(UsageError, match=complaint):
        job.world().all_reduce(array)


def test_a_registration_keeps_its_array(job):
    array = np.zeros(3)
    alive = weakref.ref(array)
    registration = job.protect("state", array, Protection.rewound, job.world())
    del array
    assert alive() is not None
    registration.release()
    assert alive() is None


def test_an_aborted_step_runs_again_from_rewound_state(job):
    cursor, faults, committed = np.zeros(1), [], []
    kept = [
        job.protect("cursor", cursor, Protection.rewound, job.world()),
        job.before_recovery(faults.append),
    ]

    def body(step):
        cursor[0] += 1
        if step.number == 2 and not faults:
            job.abort("once is enough")
            job.world().barrier()
        step.on_commit(lambda: committed.append(step))

    job.run(3, body)
    assert kept and cursor[0] == 3
    assert [(f.cause, f.evidence) for f in faults] == [
        (regroup.Cause.application, "once is enough")
    ]
    assert [step.number for step in committed] == [1, 2, 3]
    with pytest.raises(UsageError, match="has returned"):
        committed[0].on_update(print)


def test_an_exception_passes_through_run_and_tells_the_others(job):
    error = KeyError("mine")

    def body(step):
        raise error

    with pytest.raises(KeyError) as caught:
        job.run(1, body)
    assert caught.value is error
    with pytest.raises(StepAborted, match="KeyError: 'mine'") as aborted:
        job.world().barrier()
    assert aborted.value.fault.rank == 0
    assert job.recover().generation == 1


def test_a_failed_update_ends_the_member_past_any_retry_loop(job):
    with pytest.raises(Terminated, match="ZeroDivisionError") as caught:
        job.run(1, lambda step: step.on_update(lambda: 1 / 0))
    assert not isinstance(caught.value, Exception)
    assert (caught.value.reason, caught.value.code) == (regroup.Reason.failed, 1)


def test_sharded_state_and_a_ramp(job):
    def initialize(offset, values):
        np.from_dlpack(values)[:] = 1

    state = job.shard("state", job.world(), count=50_000, initialize=initialize)
    job.set_batching(3, ramp=lambda consumed: min(3, consumed + 1))
    offsets = []

    def double(offset, arrays):
        offsets.append(offset)
        np.from_dlpack(arrays[0])[:] *= 2

    job.run(
        3,
        lambda step: step.on_update(
            lambda: ShardedState.update([state], 0, double, run_length=32768)
        ),
    )
    assert offsets == [0, 32768] * 3
    assert np.from_dlpack(state.copies()[0].values).tolist() == [8] * 50_000
    assert (state.shards()[0].holders, job.consumed_microbatches) == ([0], 6)


def test_a_job_that_has_ended_refuses_calls(job):
    world = job.world()
    with pytest.raises(UsageError, match="inside one of its own calls"):
        job.once(job.finish)
    job.finish()
    with pytest.raises(UsageError, match="has left"):
        job.world()
    with pytest.raises(UsageError, match="no longer exists"):
        world.barrier()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_ends_the_job(job):
    if (child := os.fork()) == 0:
        try:
            job.world()
        except UsageError:
            job.finish()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert job.once(job.world().barrier)


@pytest.mark.parametrize(("status", "has_finished"), [(0, True), (3, False)])
def test_only_an_exit_with_a_failure_is_a_death(status, has_finished):
    faults, both_have_voted = [], threading.Barrier(2, timeout=60)

    def program(job):
        job.once(lambda: None)
        both_have_voted.wait()
        if job.rank == 1:
            sys.exit(status)
        with pytest.raises(StepAborted) as caught:
            job.world().barrier()
        faults.append(str(caught.value))

    with pytest.raises(SystemExit):
        on_ranks(2, program)
    assert ["it has finished" in each for each in faults] == [has_finished]


def test_guarded_main_exits_with_the_programs_status():
    regroup.guarded_main(lambda: 0)
    with pytest.raises(SystemExit, match="3"):
        regroup.guarded_main(lambda: 3)


def test_a_spare_that_is_never_needed_exits_quietly(tmp_path):
    outcome = launch(tmp_path, 2, WORKERS / "counting.py", flags=["--spares", 1])
    assert len(outcome.reports) == 2 and outcome.only("causes") == []
    assert "Traceback" not in outcome.log


def test_the_stub_names_what_the_extension_has():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    def members(node):
        return public(getattr(each, "name", None) or target(each) for each in node.body)

    def target(node):
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        return getattr(targets[0], "id", "_")

    stub = ast.parse((ROOT / "python/regroup/_core.pyi").read_text())
    classes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef)}
    reducer = {"FixedPointFormat", "gather_from_owners", "reduce_to_holders", "summarize_step"}
    assert members(stub) == public(vars(regroup._core))
    # Only regroup.torch uses those.
    assert members(stub) - set(regroup.__all__) == reducer | {
        "StepChecks",
        "apply_adamw",
        "set_cache_release",
        "start_gathering_from_owners",
        "start_reducing_to_owners",
    }
    for name in public(classes):
        declared = members(classes[name])
        bound = getattr(regroup._core, name)
        assert declared == public(getattr(bound, "__members__", None) or vars(bound)), name
        for method in classes[name].body:
            if isinstance(method, ast.FunctionDef) and public([method.name]):
                signature = getattr(bound, method.name).__doc__ or ""
                for each in [] if method.decorator_list else method.args.args[1:]:
                    assert f"{each.arg}: " in signature, signature
                for each in method.args.kwonlyargs:
                    assert f"{each.arg}: " in signature.partition("*")[2], signature


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("kill@rank=1,rank=2", "'rank' is given twice"),
        ("kill@=2", "'' is not rank"),
        ("kill@op=allreduce", "'allreduce' is no operation"),
        ("kill@group=", "'group' has no value"),
        ("kill@group=tensor", "there is no group 'tensor'"),
    ],
)
def test_an_injection_that_would_miss_its_target_is_refused(entry, reason):
    options = regroup.Options()
    options.inject = f"{entry},step=9"
    with pytest.raises(UsageError, match=reason):
        Job.join(options)

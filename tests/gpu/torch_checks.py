"""Checks of the PyTorch back end on CUDA tensors, for two or more ranks under `regroup run`.

With `--device cpu` it runs what needs no stream, which shows that the script itself works.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from regroup.torch import Training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("what", choices=["streams", "timing"])
parser.add_argument("--device", default="cuda")
parser.add_argument("--store", default="store", help="a new file, for the timing's other back end")
args = parser.parse_args()
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_CUDA = args.device == "cuda"
LARGE = 1 << (24 if IS_CUDA else 18)  # More elements than NCCL's buffers hold.
if IS_CUDA:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def full(count, value):
    return torch.full((count,), float(value), device=args.device)


def synchronize():
    if IS_CUDA:
        torch.cuda.synchronize()


def results_reach_a_waiter_on_another_stream():
    lists = [[full(LARGE, -1) for _ in range(WORLD)] for _ in range(2)]
    own = full(LARGE, RANK)
    synchronize()
    with torch.cuda.stream(torch.cuda.Stream()) if IS_CUDA else contextlib.nullcontext():
        works = [dist.all_gather(each, own, async_op=True) for each in lists]
    for work, parts in zip(works, lists):
        work.wait()
        assert [part[-1].item() for part in parts] == list(range(WORLD))


def an_early_receive_holds_up_nothing():
    total, received = full(LARGE, 1), full(LARGE, 0)
    if RANK < 2:  # The first message builds the pair's communicator, which blocks.
        dist.recv(received, 1) if RANK == 0 else dist.send(total, 0)
    work = dist.irecv(received, 1) if RANK == 0 else None
    dist.all_reduce(total, async_op=True).wait()
    assert total[-1].item() == WORLD
    if RANK == 1:
        dist.send(total, 0)
    if work is not None:
        work.wait()
        assert received[-1].item() == WORLD


def coalesced_ranks_may_all_send_first():
    received = full(LARGE, -1)
    with dist._coalescing_manager(device=torch.device(args.device), async_ops=True) as manager:
        dist.isend(full(LARGE, RANK), (RANK + 1) % WORLD)
        dist.irecv(received, (RANK - 1) % WORLD)
    manager.wait()
    assert received[-1].item() == (RANK - 1) % WORLD


def a_barrier_follows_an_operation_that_nobody_waits_for():
    total = full(LARGE, 1)
    dist.all_reduce(total, async_op=True)
    dist.barrier()
    assert total[-1].item() == WORLD


def neither_wait_nor_a_future_stops_the_host():
    """Rank 0 gets through both before the others have begun."""
    total, token, threads = full(LARGE, 1), torch.zeros(1), []

    def double(future):
        threads.append(threading.current_thread())
        return 2 * future.value()[0]

    if RANK != 0:
        dist.broadcast(token, 0)
    work = dist.all_reduce(total, async_op=True)
    future = work.get_future()
    work.wait()
    if RANK == 0:
        assert future.done() and not work.is_completed()
        dist.broadcast(token, 0)
    assert future.then(double).wait()[-1].item() == 2 * WORLD
    assert threads == [threading.current_thread()]


def premultiplied_sums_need_no_copy():
    total = full(LARGE, 3)
    before = torch.cuda.memory_allocated() if IS_CUDA else 0
    work = dist.all_reduce(total, dist._make_nccl_premul_sum(0.5), async_op=True)
    assert not IS_CUDA or torch.cuda.memory_allocated() <= before
    work.wait()
    assert total[-1].item() == 1.5 * WORLD


def a_group_takes_the_options_of_nccl(group):
    total = full(LARGE, 1)
    work = dist.all_reduce(total, group=group, async_op=True)
    work.wait()
    assert total[-1].item() == WORLD and work.stream.priority < 0


def tuned_group():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 2
    return dist.new_group(pg_options=options)


def make_model(width, layers, **options):
    torch.manual_seed(0)
    parts = [
        each for _ in range(layers) for each in (torch.nn.Linear(width, width), torch.nn.Tanh())
    ]
    model = DistributedDataParallel(torch.nn.Sequential(*parts).to(args.device), **options)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def train(model, optimizer, inputs, step):
    """`step` is None without Regroup."""
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    (loss * (1.0 if step is None else step.weight)).backward()
    optimizer.step()


def check_streams():
    dist.init_process_group("regroup")
    tuned = tuned_group() if IS_CUDA else None
    # On the host, callbacks run on another thread, and PowerSGD needs a single bucket.
    model, optimizer = make_model(256, 8, bucket_cap_mb=0.25 if IS_CUDA else 100)
    buckets = set()

    def hook(state, bucket):
        buckets.add(bucket.index())
        return powerSGD_hook.powerSGD_hook(state, bucket)

    state = powerSGD_hook.PowerSGDState(
        None, start_powerSGD_iter=2, use_error_feedback=False, warm_start=False
    )
    model.register_comm_hook(state, hook)
    training = Training(microbatches=WORLD)
    training.protect(model, optimizer)
    torch.manual_seed(RANK)
    # The job compares the ranks' weights when the run ends.
    inputs = torch.randn(16, 256, device=args.device)
    training.run(8, lambda step: train(model, optimizer, inputs, step))
    assert len(buckets) > 1 or not IS_CUDA

    checks = [
        results_reach_a_waiter_on_another_stream,
        an_early_receive_holds_up_nothing,
        coalesced_ranks_may_all_send_first,
        a_barrier_follows_an_operation_that_nobody_waits_for,
        premultiplied_sums_need_no_copy,
    ]
    if IS_CUDA:
        checks += [neither_wait_nor_a_future_stops_the_host]
        checks += [functools.partial(a_group_takes_the_options_of_nccl, tuned)]
    for check in checks:
        training.once(check)
    assert training.job.generation == 0
    print("the checks of streams have passed")


def time_steps():
    """Prints the median time of a DDP step of 300 tensors, on both back ends."""
    width, rows, steps = (1024, 8192, 12) if IS_CUDA else (8, 8, 6)
    inputs = torch.randn(rows, width, device=args.device)

    def timed(run):
        model, optimizer = make_model(width, 150)
        ends = []

        def body(step):
            train(model, optimizer, inputs, step)
            ends.append(time.perf_counter())

        run(model, optimizer, body)  # CUDA's queue is shorter than a step, so the host keeps pace.
        return statistics.median(b - a for a, b in itertools.pairwise(ends[2:]))

    def plainly(model, optimizer, body):
        for _ in range(steps):
            body(None)

    def protected(model, optimizer, body):
        training = Training(microbatches=WORLD)
        training.protect(model, optimizer)
        training.run(steps, body)

    other = "nccl" if IS_CUDA else "gloo"
    store = f"file://{os.path.abspath(args.store)}"
    dist.init_process_group(other, store, rank=RANK, world_size=WORLD)
    theirs = timed(plainly)
    dist.destroy_process_group()
    dist.init_process_group("regroup")
    ours = timed(protected)
    if RANK == 0:
        print(
            f"on {WORLD} ranks, a DDP step takes {1000 * theirs:.1f} ms on {other} and {1000 * ours:.1f} ms on "
            f"Regroup: {100 * (ours / theirs - 1):+.1f}% (target: within 2%)"
        )


check_streams() if args.what == "streams" else time_steps()

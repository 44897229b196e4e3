"""Steps in their usual order, beside the same training in one process."""

import contextlib
import weakref

import pytest
import torch
import torch.distributed as dist
from loops import (
    adam,
    assert_all_close,
    finish,
    loss_of,
    make_net,
    ordinary_step,
    replaced,
    samples,
    start,
    train_alone,
    weights,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from regroup.torch import ReplicaOptimizer, Training, mpu


def serial_weights(steps, microbatches):
    net = make_net()
    return weights(train_alone(net, [adam(net.parameters())], range(1, steps + 1), microbatches))


@pytest.mark.parametrize("point", ["compute", "vote", "voted", "update", "commit"])
def test_what_follows_the_optimizer_runs_once_on_each_survivor(tmp_path, point):
    def program():
        training, model, logged = start(), DDP(make_net()), []
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)

        def train(step):
            ordinary_step(model, optimizer)(step)
            logged.append(step.number)

        training.run(6, train)
        assert (logged, dist.get_world_size()) == ([1, 2, 3, 4, 5, 6], 2)
        return weights(model)

    outcome = finish(tmp_path, program, 3, [f"kill@rank=0,step=3,point={point}"])
    assert_all_close(outcome, serial_weights(6, 3))


def test_a_survivor_keeps_one_microbatch_of_activations_and_reduces_once(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        optimizer, alive, most, reductions = adam(model.parameters()), weakref.WeakSet(), [], []
        training.protect(model, optimizer)
        model.module[1].register_forward_hook(lambda _, __, output: alive.add(output))
        model.module[4].register_forward_hook(lambda *_: most.append(len(alive)))

        def hook(_, bucket):
            reductions.append(training.current_step.number)
            work = dist.all_reduce(bucket.buffer(), async_op=True)
            return work.get_future().then(lambda done: done.value()[0] / dist.get_world_size())

        model.register_comm_hook(None, hook)
        training.run(4, ordinary_step(model, optimizer))
        assert set(most) == {1} and reductions[-2:] == [3, 4]
        return weights(model)

    assert_all_close(finish(tmp_path, program, 3, ["kill@rank=1,step=2"]), serial_weights(4, 3))


def test_a_closure_comes_before_the_commit_point(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)

        def train(step):
            def closure():
                optimizer.zero_grad()
                for id in step.microbatches:
                    step.backward(loss_of(model, id))

            optimizer.step(closure)

        training.run(5, train)
        return weights(model)

    assert_all_close(
        finish(tmp_path, program, 3, ["kill@rank=2,step=3,op=all_reduce"]), serial_weights(5, 3)
    )


def test_an_update_of_the_scripts_own_follows_commit(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        training.protect(model)

        def train(step):
            for id in step.microbatches:
                step.backward(loss_of(model, id))
            step.commit()
            with torch.no_grad():
                for each in model.parameters():
                    each -= 0.1 * each.grad
            model.zero_grad()

        training.run(5, train)
        return weights(model)

    net = make_net()
    train_alone(net, [torch.optim.SGD(net.parameters(), 0.1)], range(1, 6), 3)
    outcome = finish(tmp_path, program, 3, ["kill@rank=1,step=3,point=voted"])
    assert_all_close(outcome, weights(net))


@pytest.mark.parametrize("uses_no_sync", [False, True])
def test_a_loop_of_plain_backward_passes_goes_through_uneven_shares(tmp_path, uses_no_sync):
    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)

        def train(step):
            for id in step.microbatches:
                waits = uses_no_sync and id != step.microbatches[-1]
                with model.no_sync() if waits else contextlib.nullcontext():
                    (loss_of(model, id) * step.weight / len(step.microbatches)).backward()
            optimizer.step()
            optimizer.zero_grad()

        training.run(5, train)
        return weights(model)

    assert_all_close(finish(tmp_path, program, 3, ["kill@rank=0,step=2"]), serial_weights(5, 3))


class Communicating(nn.Module):
    """It communicates in its forward pass, as SyncBatchNorm does on a GPU."""

    def forward(self, x):
        dist.all_reduce(torch.ones(1))
        return x


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: DDP(net.insert(2, Communicating())),
        lambda net: DDP(Recomputed(net)),
        lambda net: torch.compile(DDP(net), backend="eager"),
        lambda net: DDP(torch.compile(net, backend="eager")),
    ],
    ids=["communicating", "recomputed", "compiled outside", "compiled inside"],
)
def test_a_model_of_any_kind_goes_through_uneven_shares(tmp_path, wrap):
    def program():
        training, model = start(), wrap(make_net())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)
        training.run(5, ordinary_step(model, optimizer))
        return weights(model)

    assert_all_close(finish(tmp_path, program, 3, ["kill@rank=0,step=3"]), serial_weights(5, 3))


def test_fsdp_ranks_each_train_on_their_own_microbatches(tmp_path):
    def program():
        training, net = start(4), make_net()
        mesh = init_device_mesh("cpu", (3,))
        fully_shard(net[2], mesh=mesh)
        optimizer = adam(fully_shard(net, mesh=mesh).parameters())
        training.protect(net, optimizer)
        training.run(4, ordinary_step(net, optimizer))
        whole = []
        training.once(
            lambda: whole.extend(each.full_tensor().detach() for each in net.parameters())
        )
        return whole

    assert_all_close(
        finish(tmp_path, program, 3, ["abort@rank=1,step=2,op=all_gather"]), serial_weights(4, 4)
    )


def adversaries(wrap):
    generator, discriminator = (
        wrap(make_net()),
        wrap(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))),
    )
    optimizers = adam(generator.parameters()), adam(discriminator.parameters())

    def take_turn(number, ids, backward):
        optimizer = optimizers[number % 2]
        optimizer.zero_grad()
        for id in ids:
            made = (
                generator(samples(id))
                if number % 2 == 0
                else getattr(generator, "module", generator)(samples(id)).detach()
            )
            backward(discriminator(made).sigmoid().mean() * (-1) ** number)
        optimizer.step()

    return generator, discriminator, optimizers, take_turn


def test_two_models_take_turns(tmp_path):
    def program():
        training = start()
        generator, discriminator, optimizers, take_turn = adversaries(DDP)
        training.protect(generator, discriminator, *optimizers)
        training.run(8, lambda step: take_turn(step.number, step.microbatches, step.backward))
        return weights(generator) + weights(discriminator)

    generator, discriminator, _, take_turn = adversaries(lambda net: net)
    for number in range(1, 9):
        take_turn(number, range(3 * number - 3, 3 * number), lambda loss: (loss / 3).backward())
    outcome = finish(tmp_path, program, 3, ["kill@rank=0,step=4,point=update"])
    assert_all_close(outcome, weights(generator) + weights(discriminator))


def test_a_plateau_scheduler_follows_an_evaluation_in_a_section(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        training.protect(model, optimizer, scheduler)

        def evaluate():
            with torch.no_grad():
                error = loss_of(model, dist.get_rank())
            dist.all_reduce(error)
            scheduler.step(error)

        for epoch in (1, 2, 3, 4):
            training.run(3 * epoch, ordinary_step(model, optimizer))
            training.once(evaluate)
        return [*weights(model), torch.tensor(optimizer.param_groups[0]["lr"])]

    fault_free = replaced(tmp_path / "fault_free", program, 2).results[0]
    assert fault_free[-1].item() == pytest.approx(0.02e-3)
    faults = "kill@rank=0,step=7,op=all_reduce", "kill@rank=1,step=11"
    assert_all_close(replaced(tmp_path / "killed", program, 2, *faults), fault_free, atol=0)


def test_exact_mode_counts_context_ranks_in_its_limit(tmp_path):
    def program():
        dist.init_process_group("regroup")
        mpu.initialize(cp=4)
        training, weight, results = Training(1), torch.zeros(1, requires_grad=True), []
        optimizer = ReplicaOptimizer([weight], torch.optim.SGD, lr=1, exact=True)
        training.protect(optimizer)

        def train(step):
            step.backward(weight.sum() * 3e6)  # The sum of four such terms would overflow.
            results.append(optimizer.step())

        training.run(1, train)
        return results[0].skipped, weight.item()

    assert finish(tmp_path, program, 4).results == [(True, 0)] * 4


def test_sharded_optimizers_reduce_together_though_a_rank_has_no_share(tmp_path):
    def program():
        training, net = start(2), make_net()
        halves = net[:2], net[2:]
        optimizers = [
            ReplicaOptimizer(each.parameters(), torch.optim.Adam, lr=0.02, eps=1e-3)
            for each in halves
        ]
        training.protect(net, *optimizers)
        training.run(3, ordinary_step(net, *optimizers))
        return weights(net)

    assert_all_close(finish(tmp_path, program, 3), serial_weights(3, 2))

"""State as programs treat it: changed between runs and in sections, growing, and of any size."""

import contextlib
import functools
import os
import time
from pathlib import Path

import forked_jobs
import pytest
import torch
import torch.distributed as dist
from forked_jobs import may_die
from loops import (
    SAVING,
    adam,
    assert_all_close,
    finish,
    make_net,
    ordinary_step,
    replaced,
    samples,
    start,
    train_alone,
    weights,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from regroup.torch import ReplicaOptimizer


def is_first_time(name):
    with contextlib.suppress(FileExistsError):
        Path(name).touch(exist_ok=False)
        return True
    return False


def test_a_section_that_is_cut_short_is_undone_with_its_structure(tmp_path):
    def change(net, optimizer):
        net[0].weight.detach().mul_(0.5)
        optimizer.state[net[0].bias]["exp_avg"].add_(0.01)
        optimizer.param_groups[0]["lr"] /= 2
        net[4].requires_grad_(True)
        optimizer.add_param_group({"params": list(net[4].parameters())})

    def make():
        net = make_net()
        net[4].requires_grad_(False)
        return net, adam(net[:4].parameters())

    def program():
        training, (net, optimizer) = start(), make()
        model = DDP(net)
        training.protect(model, optimizer)
        training.run(3, ordinary_step(model, optimizer))
        training.once(lambda: (change(net, optimizer), may_die("section"), dist.barrier()))
        training.run(8, ordinary_step(model, optimizer))
        return weights(net)

    net, optimizer = make()
    change(train_alone(net, [optimizer], range(1, 4), 2), optimizer)
    train_alone(net, [optimizer], range(4, 9), 2)
    assert_all_close(
        replaced(tmp_path, program, 2, "die@section", "kill@rank=0,step=6"), weights(net)
    )


def test_a_flipped_bit_shows_as_damage(tmp_path):
    """Every other test asserts that there is no damage, so that check must be able to fail."""

    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)
        training.run(4, ordinary_step(model, optimizer))

    flip = "bitflip@rank=1,step=2,state=model/module.0.weight"
    outcome = forked_jobs.run(tmp_path, program, forked_jobs.Launch(2, [flip]))
    assert outcome.status == 0 and outcome.journal.causes == ["memory"] and "damaged" in outcome.log


def test_a_section_that_only_reads_copies_no_weights(training):
    net = make_net()
    training.protect(net)
    training.run(1, lambda step: None)
    address, seen = net[0].weight.data_ptr(), []

    def read():
        net(samples(0)), torch.save(net.state_dict(), os.devnull)
        seen.append(torch._C._data_address(net[0].weight))

    training.once(read)
    assert seen == [address] == [net[0].weight.data_ptr()]


def test_optimizers_start_in_protected_memory_with_their_usual_bits(tmp_path):
    makers = [torch.optim.Adam, torch.optim.Adamax, torch.optim.RAdam, torch.optim.Adadelta]
    for settings in (
        {},
        {"nesterov": True},
        {"foreach": True},
        {"fused": True},
        {"dampening": 0.5},
    ):
        makers.append(functools.partial(torch.optim.SGD, momentum=0.9, **settings))

    def make():
        return [each([nn.Parameter(torch.ones(4))], lr=0.1) for each in makers]

    def step_all(optimizers):
        for each in optimizers:
            each.param_groups[0]["params"][0].grad = torch.tensor([-0.0, 0.0, 0.3, -7.0])
        for each in optimizers:
            each.step()
        return [
            [value for one in each.state.values() for value in one.values()] for each in optimizers
        ]

    def bits(states):
        return [[each.numpy().tobytes() for each in state] for state in states]

    def program():
        training, optimizers, states = start(), make(), []
        training.protect(*optimizers)
        training.run(1, lambda _: states.extend(step_all(optimizers)))
        now = [next(iter(each.state.values())).values() for each in optimizers]
        return bits(states), [set(map(id, a)) == set(map(id, b)) for a, b in zip(states, now)]

    was_not_copied = [True] * (len(makers) - 1) + [False]
    assert finish(tmp_path, program, 1).results == [(bits(step_all(make())), was_not_copied)]


def test_a_first_step_allocates_no_third_copy_of_the_gradients(tmp_path):
    def program():
        training, model = start(), DDP(nn.Sequential(nn.Linear(3, 512), nn.Linear(512, 512)))
        optimizer = torch.optim.SGD(model.parameters())
        training.protect(model, optimizer)
        with torch.profiler.profile(profile_memory=True) as profile:
            training.run(1, ordinary_step(model, optimizer))
        return sum(e.cpu_memory_usage for e in profile.events() if e.name == "aten::zeros_like")

    assert max(finish(tmp_path, program, 2).results) < 4 * 512 * 512


def test_a_new_head_and_its_optimizer_join_between_runs(tmp_path):
    def add_head(net):
        torch.manual_seed(1)
        net.append(nn.Linear(1, 1))
        return torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)

    def program():
        training, net = start(), make_net()
        model, first = DDP(net), adam(net.parameters())
        training.protect(net, first)
        training.run(3, ordinary_step(model, first))
        second = add_head(net)
        model = DDP(net)
        training.protect(second)
        training.run(9, ordinary_step(model, second))
        return weights(net)

    net = make_net()
    train_alone(net, [adam(net.parameters())], range(1, 4), 2)
    train_alone(net, [add_head(net)], range(4, 10), 2)
    assert_all_close(replaced(tmp_path, program, 2, "kill@rank=0,step=6"), weights(net))


def test_a_hook_keeps_its_state_through_a_replacement(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)
        training.run(9, ordinary_step(model, optimizer))
        assert state.iter == 9 and state.error_dict[0].any()
        return weights(model)

    fault_free = replaced(tmp_path / "fault_free", program, 2).results[0]
    faults = "kill@rank=0,step=5,point=vote", "abort@rank=1,step=7,op=all_reduce"
    assert_all_close(replaced(tmp_path / "killed", program, 2, *faults), fault_free, atol=0)


def test_fifty_thousand_tensors_go_to_a_replacement_and_through_a_checkpoint(tmp_path):
    def program():
        training, model = start(), nn.ParameterList(torch.zeros(1) for _ in range(50_000))
        training.protect(model)

        def train(step):
            step.commit()
            torch._foreach_add_([each.detach() for each in model.parameters()], 1)

        training.run(int(os.environ["STEPS"]), train)
        return {each.item() for each in model.parameters()}

    saving = SAVING | {"REGROUP_CHECKPOINT_EVERY": 3}
    assert (
        replaced(tmp_path, program, 2, "kill@rank=1,step=2", STEPS=3, **saving).results == [{3}] * 2
    )
    resumed = replaced(tmp_path, program, 1, STEPS=4, **saving)
    assert resumed.results == [{4}] and resumed.journal.steps == [4]


def statistics_job(seed_by_rank):
    """A program that slows down while the job has fewer than three ranks, to wait for growth."""

    def program():
        training = start(3)
        torch.manual_seed(dist.get_rank() if seed_by_rank else 0)
        norm = nn.BatchNorm1d(3)
        training.protect(norm)
        drawn = []

        def train(step):
            time.sleep(0.02 * (dist.get_world_size() < 3))
            norm(samples(step.number) + 50)
            drawn.append(torch.rand(()).item())

        training.run(int(os.environ["STEPS"]), train)
        return norm.num_batches_tracked.item(), norm.running_mean.min().item() > 45, drawn[-1]

    return program


@pytest.mark.parametrize("seed_by_rank", [False, True])
@pytest.mark.parametrize("through", ["growth", "resume"])
def test_a_new_rank_gets_buffers_and_a_generator_as_the_script_would_have(
    tmp_path, through, seed_by_rank
):
    program = statistics_job(seed_by_rank)
    if through == "growth":
        settings = {"restarts": 1, "variables": {"STEPS": 3000}}
        outcome = finish(tmp_path, program, 3, ["kill@rank=1,step=30"], **settings)
        assert outcome.journal.decisions[-2:] == [("shrink", 2), ("grow", 3)]
    else:
        finish(tmp_path, program, 2, variables=SAVING | {"STEPS": 30})
        outcome = finish(tmp_path, program, 3, variables=SAVING | {"STEPS": 31})
    steps = 3000 if through == "growth" else 31
    assert [each[:2] for each in outcome.results] == [(steps, True)] * 3
    assert len({each[2] for each in outcome.results}) == (3 if seed_by_rank else 1)


def test_a_roll_back_never_runs_old_steps_with_a_later_body(tmp_path):
    def program():
        training, counter = start(), nn.ParameterList([torch.zeros(())])
        training.protect(counter)

        def adding(amount):
            def train(step):
                if step.number == 7 and is_first_time("rolled back"):
                    training.job.roll_back(4, "a spike")
                step.commit()
                counter[0].detach().add_(amount)

            return train

        training.run(5, adding(1))
        training.run(8, adding(100))
        return counter[0].item()

    saving = SAVING | {"REGROUP_CHECKPOINT_EVERY": 2}
    stopped = forked_jobs.run(tmp_path, program, forked_jobs.Launch(2, variables=saving))
    assert stopped.status == 75 and "has left the call of run()" in stopped.log
    assert finish(tmp_path, program, 2, variables=saving).results == [305] * 2


def test_a_sharded_optimizer_takes_in_writes_and_thawed_layers(tmp_path):
    def phases(net, optimizer, run):
        for last_step in (3, 6, 9):
            run(last_step)
            net[0].requires_grad_(True)
            net[2].requires_grad_(last_step != 3)
            net[4].weight.detach().mul_(0.9)

    def program():
        training, net = start(), make_net()
        net[0].requires_grad_(False)
        optimizer = ReplicaOptimizer(net.parameters(), torch.optim.Adam, lr=0.02, eps=1e-3)
        training.protect(net, optimizer)
        phases(net, optimizer, lambda last: training.run(last, ordinary_step(net, optimizer)))
        return weights(net)

    net = make_net()
    net[0].requires_grad_(False)
    plain = adam(net.parameters())
    phases(net, plain, lambda last: train_alone(net, [plain], range(last - 2, last + 1), 3))
    assert_all_close(finish(tmp_path, program, 3, ["kill@rank=0,step=5"]), weights(net))


def test_the_buffers_of_a_model_whose_optimizer_alone_is_protected(tmp_path):
    def program():
        training, net = start(), make_net().insert(1, nn.BatchNorm1d(8))
        optimizer = ReplicaOptimizer(net.parameters(), torch.optim.SGD, lr=0.01)
        training.protect(optimizer)
        training.run(6, ordinary_step(net, optimizer))
        return net[1].num_batches_tracked.item()

    assert replaced(tmp_path, program, 2, "kill@rank=1,step=4,point=vote").results == [6, 6]


class Annealed(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.calls, self.last_input = 0, 0.0

    def forward(self, x):
        self.calls += 1
        self.last_input = x.sum().item()  # It differs by rank.
        return x * self.gain


def test_plain_attributes_of_a_module_are_undone_and_passed_on(tmp_path):
    def program():
        training, layer = start(), Annealed()
        model = DDP(make_net().append(layer))
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)

        def train(step):
            ordinary_step(model, optimizer)(step)
            layer.gain /= 2

        training.run(6, train)
        return layer.gain, layer.calls

    faults = "abort@rank=0,step=1,point=vote", "kill@rank=1,step=4,point=update"
    assert replaced(tmp_path, program, 2, *faults).results == [(1 / 64, 6)] * 2


def with_recorded_buckets(settings):
    """Returns the sizes of the parameters in each bucket, for each step."""
    training = start()
    model, seen = DDP(make_net(), bucket_cap_mb=1e-4, **settings), {}
    optimizer = adam(model.parameters())

    def hook(_, bucket):
        buckets = seen.setdefault(training.current_step.number, {})
        if bucket.index() == 0:
            buckets.clear()
        buckets[bucket.index()] = [each.numel() for each in bucket.parameters()]
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(first_value)

    model.register_comm_hook(None, hook)
    training.protect(model, optimizer)
    training.run(6, ordinary_step(model, optimizer))
    return seen


def first_value(future):
    return future.value()[0]


@pytest.mark.parametrize("settings", [{}, {"gradient_as_bucket_view": True}])
def test_ddp_has_the_buckets_of_a_fault_free_run_in_every_step(tmp_path, settings):
    """NCCL's sums depend on the buckets, so on a GPU the bits would otherwise differ."""
    program = functools.partial(with_recorded_buckets, settings)
    wanted = replaced(tmp_path / "clean", program, 2).results[0]
    assert wanted[1] != wanted[2] == wanted[6]
    faults = [f"abort@rank=0,step={step},point=vote" for step in (1, 2)]
    outcome = replaced(tmp_path / "faults", program, 2, *faults, "kill@rank=1,step=4,point=vote")
    assert [list(each) for each in outcome.results].count([4, 5, 6]) == 1
    for seen in outcome.results:
        assert seen == {step: wanted[step] for step in seen}


@pytest.mark.parametrize("settings", [{}, {"amsgrad": True}, {"fused": True}])
def test_adam_makes_no_second_copy_of_its_state(training, settings):
    net, twin = make_net(), make_net()
    optimizer = torch.optim.AdamW(net.parameters(), **settings)
    training.protect(net, optimizer)
    addresses = []

    def train(step):
        ordinary_step(net, optimizer)(step)
        addresses.append([e.data_ptr() for one in optimizer.state.values() for e in one.values()])

    training.run(2, train)
    assert addresses[0] == addresses[1]
    train_alone(twin, [torch.optim.AdamW(twin.parameters(), **settings)], (1, 2), 2)
    torch.testing.assert_close(weights(net), weights(twin))

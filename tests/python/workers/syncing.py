"""Trains a small model with tp=2 and publishes it to a replica of DTensors on Gloo."""

import multiprocessing
import os

import forks
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import regroup
import regroup.torch
from regroup.torch.weight_sync import Split, WeightReceiver, WeightSender

STEPS = 3


def whole(version):
    base = torch.arange(60.0) + 100 * version
    return {
        "layers.0.gate_up": base.view(12, 5).clone(),
        "layers.0.down": -base.view(10, 6),
        "layers.0.norm": base[:5].to(torch.bfloat16),
    }


def part(version, rank):
    gate_up, down, norm = whole(version).values()
    halves = [section.chunk(2)[rank] for section in gate_up.chunk(2)]
    return {"gate_up": torch.cat(halves), "down": down.chunk(2, 1)[rank].clone(), "norm": norm}


def train(address):
    dist.init_process_group("regroup")
    job = regroup.torch.job()
    job.set_mesh(regroup.MeshShape(tp=2))
    rank = job.mesh.coordinates(job.rank).tp
    model = torch.nn.Module()
    model.module = torch.nn.Module()
    model.module.layers = torch.nn.ModuleList([torch.nn.Module()])
    layer = model.module.layers[0]
    for name, tensor in part(0, rank).items():
        layer.register_parameter(name, torch.nn.Parameter(tensor))
    vars(layer.gate_up).update(tensor_model_parallel=True, partition_dim=0, partition_stride=2)

    training = regroup.torch.Training()
    training.protect(model)
    sender = WeightSender(model, splits={"*.down": Split(-1)}, address=address)

    def share(version):
        sender.publish(version)
        assert sender.await_receivers(2, 60) == 2

    def body(step):
        share(step.number - 1)
        step.on_update(lambda: layer.load_state_dict(part(step.number, rank)))

    training.run(STEPS, body)
    training.once(lambda: share(STEPS))


def infer(address):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    model = {name: distribute_tensor(each * 0, mesh, [Shard(0)]) for name, each in whole(0).items()}
    with WeightReceiver(model, group=dist.group.WORLD, address=address) as receiver:
        for version in range(STEPS + 1):
            assert receiver.update(60) and receiver.version == version
            for name, right in whole(version).items():
                assert torch.equal(model[name].to_local(), right.chunk(2)[dist.get_rank()])
    dist.destroy_process_group()


def follow(address):
    assert forks.run(lambda: infer(address), 2)["statuses"] == [0, 0]


def main(address):
    replica = multiprocessing.get_context("fork").Process(target=follow, args=(address,))
    replica.start()
    trainer = forks.run(lambda: train(address), 4, "kill@rank=1,step=2,op=all_gather,group=world")
    replica.join()
    forks.write_outcomes({"trainer": trainer["statuses"], "replica": replica.exitcode})


main(os.environ["ADDRESS"])

"""Runs every call on Gloo, on the host, and then on Regroup, and reports where they differ."""

import itertools
import os
import traceback
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from common import DEVICE, report
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import regroup.torch

warnings.simplefilter("ignore", FutureWarning)
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
Op = dist.ReduceOp
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def device():
    return "cpu" if dist.get_backend() == "gloo" else DEVICE


class Call:
    """One way of making a call: the group, the tensors' layout and type, and async_op."""

    def __init__(self, group, layout, asynchronous, dtype=torch.float32):
        self.group, self.layout, self.dtype = group, layout, dtype
        self.keywords = {"group": group, "async_op": asynchronous}
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.root = self.ranks[-1]
        self.seeds = itertools.count(1000 * RANK)

    def tensor(self, rows=2):
        """Small integers, so that every order of summing gives the same bits."""
        columns = {"empty": 0, "large": 70_001}.get(self.layout, 3)
        generator = torch.Generator().manual_seed(next(self.seeds))
        values = torch.randint(0, 5, (rows, columns), generator=generator).to(device(), self.dtype)
        # Gloo treats some strided tensors as if they had no gaps, so it gets plain ones.
        if self.layout != "strided" or dist.get_backend() == "gloo":
            return values
        return values.new_zeros(columns, 2 * rows).T[::2].copy_(values)

    def each(self):
        return [self.tensor() for _ in self.ranks]

    def __call__(self, function, *arguments, **keywords):
        work = function(*arguments, **keywords, **self.keywords)
        assert (work is not None) == self.keywords["async_op"]
        if work is not None:
            work.wait()
        return arguments[0] if arguments else None


def rooted(call, function, **lists):
    tensor = call.tensor()
    lists = {key: value if RANK == call.root else None for key, value in lists.items()}
    call(function, tensor, *lists.values(), call.root)
    return [tensor, *lists.values()]


def reduce(call):
    tensor = call(dist.reduce, call.tensor(), call.root)
    return tensor if RANK == call.root else None


def all_to_all(call):
    outputs, inputs = call.each(), call.each()
    if dist.get_backend() == "gloo" and torch.__version__ < "2.13":  # It has only the single form.
        return call(dist.all_to_all_single, torch.cat(outputs), torch.cat(inputs)).chunk(call.size)
    return call(dist.all_to_all, outputs, inputs)


def uneven_all_to_all(call):
    sent = [(call.rank + 2 * peer) % 3 for peer in range(call.size)]
    received = [(peer + 2 * call.rank) % 3 for peer in range(call.size)]
    output, tensor = call.tensor(sum(received)), call.tensor(sum(sent))
    return call(dist.all_to_all_single, output, tensor, received, sent)


def ring(call):
    got, batched = call.tensor(), call.tensor()
    after, before = call.ranks[(call.rank + 1) % call.size], call.ranks[call.rank - 1]
    halves = [(dist.isend, call.tensor(), after), (dist.irecv, got, before)]
    if got.is_cuda and call.rank == 0:  # A stream runs them in turn, so someone must receive first.
        halves.reverse()
    works = [half(tensor, peer, call.group) for half, tensor, peer in halves]
    works += dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, call.tensor(), after, call.group),
            dist.P2POp(dist.irecv, batched, before, call.group),
        ]
    )
    for work in works:
        work.wait()
    return got, batched


def coalescing_manager(call):
    tensors = [call.tensor(), call.tensor(5)]
    with dist._coalescing_manager(call.group, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor, group=call.group)
    manager.wait()
    return tensors


def objects(call):
    own, is_root = {"rank": RANK, "text": "x" * RANK}, RANK == call.root
    everyone, gathered, scattered = [None] * call.size, [None] * call.size, [None]
    broadcast = [own, RANK]
    dist.all_gather_object(everyone, own, call.group)
    dist.gather_object(own, gathered if is_root else None, call.root, call.group)
    dist.broadcast_object_list(broadcast, call.root, call.group)
    dist.scatter_object_list(scattered, everyone if is_root else None, call.root, call.group)
    return everyone, gathered, broadcast, scattered


CALLS = {
    "barrier": lambda c: c(dist.barrier),
    "all_reduce": lambda c: c(dist.all_reduce, c.tensor()),
    "all_reduce_coalesced": lambda c: c(dist.all_reduce_coalesced, [c.tensor(), c.tensor(5)]),
    "broadcast": lambda c: c(dist.broadcast, c.tensor(), c.root),
    "all_gather": lambda c: c(dist.all_gather, c.each(), c.tensor()),
    "all_gather_into_tensor": lambda c: c(
        dist.all_gather_into_tensor, c.tensor(2 * c.size), c.tensor()
    ),
    "_all_gather_base": lambda c: c(dist._all_gather_base, c.tensor(2 * c.size), c.tensor()),
    "all_gather_coalesced": lambda c: c(
        dist.all_gather_coalesced,
        [[c.tensor(), c.tensor(5)] for _ in c.ranks],
        [c.tensor(), c.tensor(5)],
    ),
    "reduce": reduce,
    "reduce_scatter": lambda c: c(dist.reduce_scatter, c.tensor(), c.each()),
    "reduce_scatter_tensor": lambda c: c(
        dist.reduce_scatter_tensor, c.tensor(), c.tensor(2 * c.size)
    ),
    "_reduce_scatter_base": lambda c: c(
        dist._reduce_scatter_base, c.tensor(), c.tensor(2 * c.size)
    ),
    "gather": lambda c: rooted(c, dist.gather, gather_list=c.each()),
    "scatter": lambda c: rooted(c, dist.scatter, scatter_list=c.each()),
    "all_to_all": all_to_all,
    "all_to_all_single": lambda c: c(
        dist.all_to_all_single, c.tensor(2 * c.size), c.tensor(2 * c.size)
    ),
    "uneven_all_to_all": uneven_all_to_all,
    "ring": ring,
    "coalescing_manager": coalescing_manager,
    "objects": objects,
}


def reductions():
    plain = [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX]
    cases = [*itertools.product(FLOATS + INTEGERS, plain), (torch.complex64, Op.SUM)]
    cases += itertools.product(INTEGERS, [Op.BAND, Op.BOR, Op.BXOR])
    cases += [(torch.float32, Op.AVG), (torch.bool, Op.MAX), (torch.bool, Op.MIN)]
    results = []
    for dtype, op in cases:
        call = Call(None, "plain", False, dtype)
        results.append(call(dist.all_reduce, call.tensor(), op))
        if not dtype.is_complex or torch.__version__ >= "2.13":  # An older Gloo cannot.
            results.append(
                call(dist.reduce_scatter_tensor, call.tensor(), call.tensor(2 * WORLD), op)
            )
        results.append(call(dist.all_gather, call.each(), call.tensor()))
    return results


def sparse():
    dense = torch.zeros(6, 2, device=device())
    dense[: 2 * RANK] = RANK
    tensor = dense.to_sparse(1)
    dist.all_reduce(tensor)
    return tensor.to_dense()


def futures():
    tensor = torch.full((100_000,), float(RANK), device=device())
    doubled = dist.all_reduce(tensor, async_op=True).get_future().then(lambda f: 2 * f.value()[0])
    dropped = torch.ones_like(tensor)
    dist.all_reduce(dropped, async_op=True)
    dist.barrier()
    return doubled.wait(), dropped


def device_mesh():
    mesh = init_device_mesh(device(), (2, WORLD // 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(35.0, device=device()).view(5, 7)
    spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    turned = spread.redistribute(mesh, [Shard(1), Shard(0)])
    rank = torch.tensor(RANK, device=device())
    dist.all_reduce(rank, group=mesh.get_group("tp"))
    return turned.to_local(), (spread @ spread.T).full_tensor(), spread.sum().full_tensor(), rank


def train(wrap):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(9, 33), torch.nn.Tanh(), torch.nn.Linear(33, 17)]
    model = wrap(torch.nn.Sequential(*layers).to(device()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(RANK)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(4, 9).to(device())).square().mean().backward()
        optimizer.step()
    return [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]


def with_power_sgd(model):
    model = DistributedDataParallel(model)
    model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    return model


def run_all():
    results = {}
    groups = {"world": None, "some": dist.new_group([0, 2, 3]), "all": dist.new_group()}
    for label, group in groups.items():
        if dist.get_rank(group) < 0:
            continue
        layouts = ["plain", "strided", "empty", "large"] if group is None else ["strided"]
        for (name, case), layout, later in itertools.product(CALLS.items(), layouts, [False, True]):
            results[f"{name}/{label}/{layout}/{later}"] = case(Call(group, layout, later))
    for case in (reductions, sparse, futures, device_mesh):
        results[case.__name__] = case()
    results["ddp"] = train(DistributedDataParallel)
    results["ddp_power_sgd"] = train(with_power_sgd)
    results["fsdp"] = train(
        lambda each: fully_shard(each, mesh=init_device_mesh(device(), (WORLD,)))
    )
    return results


def assert_same(ours, gloos, exactly):
    if isinstance(gloos, list | tuple):
        for pair in zip(ours, gloos, strict=True):
            assert_same(*pair, exactly)
    elif isinstance(gloos, torch.Tensor):
        torch.testing.assert_close(ours.cpu(), gloos, **({"rtol": 0, "atol": 0} if exactly else {}))
    else:
        assert ours == gloos


def beyond_gloo():
    parts = [torch.zeros(rank, dtype=torch.int16) for rank in range(WORLD)]
    dist.all_gather(parts, torch.full((RANK,), RANK, dtype=torch.int16))
    assert [part.tolist() for part in parts] == [[rank] * rank for rank in range(WORLD)]
    own = torch.zeros(RANK, dtype=torch.int16)
    dist.reduce_scatter(own, parts)
    assert own.tolist() == [WORLD * RANK] * RANK
    halved = torch.ones(3)
    dist.all_reduce(halved, dist._make_nccl_premul_sum(0.5))
    assert halved.tolist() == [WORLD / 2] * 3
    small = torch.full((3,), 0.75 * RANK).to(torch.float8_e4m3fn)
    dist.all_reduce(small)
    assert small.tolist() == [0.75 * sum(range(WORLD))] * 3
    with dist._coalescing_manager(device=torch.device(DEVICE)):
        dist.broadcast(halved.fill_(RANK), 1, async_op=True)
    assert halved.tolist() == [1] * 3
    assert dist.get_process_group_ranks(regroup.torch.group("dp")) == list(range(WORLD))
    dist.barrier(dist.new_group(backend="gloo"))


dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=WORLD)
# Where there is a GPU, PowerSGD asks CUDA to wait for host tensors too, which fails.
with mock.patch("torch.cuda.synchronize"):
    expected = run_all()
dist.destroy_process_group()

dist.init_process_group("regroup")
verdicts = {}
for key, result in run_all().items():
    try:
        assert_same(result, expected[key], exactly=not key.startswith(("ddp", "fsdp")))
        verdicts[key] = "same"
    except AssertionError:
        verdicts[key] = traceback.format_exc()
with torch.device(DEVICE):
    beyond_gloo()
dist.destroy_process_group()
report(verdicts=verdicts)

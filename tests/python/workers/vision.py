"""A loop with what scripts for GPUs tend to have. Its arguments turn on more: see WANTED."""

import sys

import torch
import torch.distributed as dist
from common import DEVICE, digest, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from regroup.torch import Training

WANTED = {name: name in sys.argv[1:] for name in ("compile", "atomics", "side-stream")}
IS_CUDA = DEVICE == "cuda"


class Net(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.2)
        super().__init__(*layers, nn.Flatten(), nn.Linear(16 * 14 * 14, 10))

    def forward(self, images):
        if WANTED["atomics"]:  # The order of these additions differs from call to call.
            values = images.repeat(64, 1, 1, 1).flatten()
            where = torch.zeros(len(values), dtype=torch.long, device=DEVICE)
            return super().forward(images) * (
                1 + images.new_zeros(1).index_add(0, where, values) / 1e4
            )
        return super().forward(images)


def train(step):
    for images, labels in step.batches(loader):
        images, labels = (each.to(DEVICE, non_blocking=True) for each in (images, labels))
        with torch.autocast(DEVICE, torch.float16, enabled=IS_CUDA):
            loss = nn.functional.cross_entropy(model(images), labels)
        step.backward(scaler.scale(loss))
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if WANTED["side-stream"]:  # A write that comes long after the step's last call has returned.
        torch.cuda._sleep(50_000_000)
        net[0].bias.detach().mul_(0.5)


torch.use_deterministic_algorithms(not WANTED["atomics"])
dist.init_process_group("regroup")
torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 3, 16, 16), torch.randint(10, (64,)))
loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1, pin_memory=IS_CUDA)
net = Net().to(DEVICE, memory_format=torch.channels_last)
model = DistributedDataParallel(net)
model = torch.compile(model) if WANTED["compile"] else model
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
scaler = torch.amp.GradScaler(DEVICE, 2.0**17)
training = Training(4)
training.protect(model, optimizer, scaler)
for epoch in (1, 2, 3):
    if WANTED["side-stream"] and epoch > 1:
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
    training.run(4 * epoch, train)
report(rank=dist.get_rank(), bits=digest(net.state_dict(), scaler.state_dict()))

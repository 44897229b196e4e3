"""Draws a script from the things that people write in training loops, and from their mistakes."""

from generator.script import Script

# Each mistake, with a part of the message with which the script may be refused.
MISTAKES = {
    "unweighted loss": "step.weight",
    "unprotected optimizer": "protect()",
    "unprotected scaler": "GradScaler is not protected",
    "unprotected model": "module is not protected",
    "unprotected average": "changes in a step and is not protected",
    "gradients never cleared": "gradients of an earlier step",
    "gradients carried between steps": "gradients of an earlier step",
    "zero_grad overtakes on_update": "puts off the optimizer's step",
    "late all_reduce": "communicates after the commit point",
    "all_reduce in the loop": "inside its loop over the microbatches",
    "load on rank 0": "on some ranks only",
    "save between runs": "state_dict() between two runs",
    "all_reduce between runs": "communicates between two calls",
    "write before the commit point": "before the commit point",
    "step outside run": "steps outside training.run()",
}
_OPTIMIZERS = [
    ("optim.SGD", "lr=0.1"),
    ("optim.SGD", "lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01"),
    # With the usual eps, these would amplify the rounding error of a gradient that is nearly 0.
    ("optim.AdamW", "lr=0.02, eps=1e-2"),
    ("optim.Adam", "lr=0.02, eps=1e-2, amsgrad=True"),
    ("optim.RMSprop", "lr=0.005, eps=1e-2, momentum=0.5"),
    ("optim.Adagrad", "lr=0.05, eps=1e-2"),
    ("optim.NAdam", "lr=0.02, eps=1e-2"),
]
_SCHEDULERS = [
    "StepLR(optimizer, 2, 0.7)",
    "ExponentialLR(optimizer, 0.9)",
    "CosineAnnealingLR(optimizer, 20)",
    "LambdaLR(optimizer, lambda done: 1 / (1 + 0.2 * done))",
    "OneCycleLR(optimizer, 0.05, LAST_STEPS[-1] + 1, cycle_momentum=False)",
    (
        "SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), "
        "lr_scheduler.ExponentialLR(optimizer, 0.9)], [2])"
    ),
]
_CURSOR = """
class Stream(Stream):
    place = 0

    def __iter__(self):
        for sample in list(super().__iter__())[self.place :]:
            self.place += 1
            yield sample
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]
"""


def draw_script(random, shape):
    return _Writer(random, shape).script


class _Writer:
    def __init__(self, random, shape):
        self._random, self._shape, self.script = random, shape, Script()
        self._add = self.script.add
        self._is_fsdp = shape.parallelism in ("fsdp", "hsdp")
        self._is_sharded = shape.parallelism == "replica"
        self._has_runs = len(shape.last_steps) > 1
        self._mistake = random.choice([*MISTAKES]) if self._often(0.15) else None
        world = shape.world
        self._microbatches = random.choice([world, world, world, 2 * world, world + 1, 5])
        self.script.microbatches = self._microbatches
        # If so, each rank has the same slot, generators and batch statistics throughout.
        self._is_steady = shape.keeps_size and self._microbatches == world
        self._is_one_batch = self._often(0.25) and self._microbatches >= 4
        self._is_one_batch |= self._mistake == "unweighted loss" and self._microbatches >= 4
        self._optimizers = ["optimizer"]
        self._update, self._after_update = [], []
        self._has_plain_attributes = True  # False beside a buffer that could be a cache.
        self._has_scheduler = self._freezes = self._has_scaler = False

        self._add("definitions", f"LAST_STEPS = {shape.last_steps}")
        for write in (
            self._start_up,
            self._layers,
            self._freezing,
            self._wrapper,
            self._data,
            self._optimizer,
            self._scheduler,
            self._passes,
            self._extras,
            self._step,
            self._between_runs,
            self._ending,
        ):
            write()

    def _often(self, probability):
        return self._random.random() < probability

    def _errs(self, mistake):
        if self._mistake == mistake:
            self.script.mistake = mistake
        return self._mistake == mistake

    def _start_up(self):
        is_default = self._microbatches == self._shape.world and self._often(0.7)
        self._add("training", f"training = Training({'' if is_default else self._microbatches})")
        marker = self._random.choice(["before_training", "start_up", "start_up"])
        if self._often(0.2):
            self._add(
                marker,
                "count = torch.tensor(len(range(dist.get_rank(), 24, dist.get_world_size())))",
                "dist.all_reduce(count)",
                "factor *= count.item() / 20",
            )
        if self._often(0.2):
            self._add(
                marker,
                "settings = [{'factor': 0.75} if dist.get_rank() == 0 else None]",
                "dist.broadcast_object_list(settings)",
                "factor *= settings[0]['factor']",
            )
        if self._often(0.1):
            self._add(marker, "dist.barrier()")
        by_rank = self._shape.parallelism == "ddp" and self._often(0.3)
        self._add("seed", f"torch.manual_seed({'dist.get_rank()' if by_rank else 0})")

    def _layers(self):
        if self._often(0.2):
            self._add("layers", "self.conv = nn.Conv2d(2, 2, 3, padding=1)")
            self._add("input", "x = x + self.conv(x.view(-1, 2, 2, 2)).flatten(1)")
            if not self._is_fsdp:
                self._add("prepare", "net = net.to(memory_format=torch.channels_last)")
        if self._often(0.15):
            self._add("layers", "self.table = nn.Embedding(3, 6)")
            self._add("hidden", "h = h + self.table((x[:, 0] > 0).long())")
        if self._often(0.15) and not self._is_fsdp:
            self._add("layers", "self.tied = nn.Linear(6, 6)")
            self._add("layers", "self.tied.weight = self.middle.weight")
            self._add("hidden", "h = self.tied(h).tanh()")
        if self._often(0.25) and not self._is_one_batch:
            self._add("layers", "self.norm = nn.BatchNorm1d(6, eps=0.1)")
            self._add("hidden", "h = self.norm(h.repeat(2, 1))[: len(h)] + h")
            if self._is_steady:
                self.script.add_result("rank 0 statistics", "list(net.norm.buffers())")
        if self._often(0.4) and self._is_steady and not self._is_one_batch:
            self._add("hidden", "h = nn.functional.dropout(h, 0.2, self.training)")
            self._add("definitions", "RANK_SEED = 100")
            self._add("setup", "torch.manual_seed(RANK_SEED + dist.get_rank())")
        if self._often(0.2):
            persistent = self._has_plain_attributes = self._often(0.7)
            self._add("layers", f"self.register_buffer('gain', torch.ones(()), {persistent})")
            self._add("hidden", "h = h * self.gain")
            writes = ["net.gain.mul_(0.98)", "net.gain = net.gain * 0.98"]
            self._after_update.append(self._random.choice(writes))
            self.script.add_result("gain", "net.gain")
        if self._often(0.15):
            self._add("layers", "self.shift = 0.0")
            self._add("hidden", "h = h + self.shift")
            if self._often(0.5) or not self._has_plain_attributes:
                self._add("methods", "def get_extra_state(self): return self.shift")
                self._add("methods", "def set_extra_state(self, state): self.shift = state")
            self._after_update.append("net.shift += 0.01")

    def _freezing(self):
        """Freezes and thaws a layer. It also decides whether `_optimizer` adds a group later."""
        self._adds_group = self._has_runs and self._often(0.15)
        if not self._often(0.3) or self._is_fsdp:
            return
        self._freezes = True
        if self._has_runs and self._often(0.6):
            self._add(self._random.choice(["prepare", "setup"]), "net.first.requires_grad_(False)")
            self._add("between_runs", "net.first.requires_grad_(epoch != 1)")
        else:
            self._add("before_passes", "net.first.requires_grad_(step.number % 5 > 2)")

    def _wrapper(self):
        if self._is_fsdp:
            shape = "(dist.get_world_size(),)"
            if self._shape.parallelism == "hsdp":
                shape = "(dist.get_world_size() // 2, 2), mesh_dim_names=('copy', 'shard')"
            self._add("wrap", f"mesh = init_device_mesh('cpu', {shape})")
            self._add("wrap", "fully_shard(net.middle, mesh=mesh)")
            self._add("wrap", "model = fully_shard(net, mesh=mesh)")
        elif self._is_sharded:
            self._add("wrap", "model = net")
        else:
            options = ["find_unused_parameters=True", "gradient_as_bucket_view=True"]
            options += ["bucket_cap_mb=0.0001", "broadcast_buffers=False"]
            options += [] if self._freezes else ["static_graph=True"]
            chosen = [each for each in options if self._often(0.15)]
            self._add("wrap", f"model = DDP({', '.join(['net', *chosen])})")
            if self._often(0.1):
                self._add("wrap", "model.register_comm_hook(None, allreduce_hook)")
        if not self._errs("unprotected model"):
            self.script.protected.append(self._random.choice(["model", "model", "net"]))

    def _data(self):
        random, world = self._random, self._shape.world
        kinds = ["sampler"] * 3 + ["elastic"] + ["stream", "stateful", "function"]
        kind = random.choice(kinds[:4] if self._is_one_batch else kinds)
        size, batches = random.choice([2, 3]), random.randint(2, 5)
        has_epochs = kind == "sampler" and self._has_runs and self._microbatches % world == 0
        if has_epochs and self._often(0.5):  # Each run is one epoch.
            batches = self._shape.last_steps[0] * self._microbatches // world
            self._add("before_run", "loader.sampler.set_epoch(epoch)")
        samples = world * size * batches - (0 if self._is_one_batch else random.randrange(3))
        self._add(
            "definitions",
            f"data = torch.randn({samples}, 8, generator=torch.Generator().manual_seed(1))",
        )
        workers = f", num_workers={random.choice([1, 2])}" if self._often(0.04) else ""
        shuffle = f"shuffle={self._often(0.7)}"
        if kind == "sampler":
            loader = (
                f"DataLoader(data, {size}, sampler=DistributedSampler(data, {shuffle}){workers})"
            )
        elif kind == "elastic":
            loader = (
                f"DataLoader(data, batch_sampler=ElasticSampler(data, {size}, {shuffle}){workers})"
            )
        else:
            loader = self._stream(kind, size)
        self._add("definitions", f"def make_loader(rank, ranks): return {loader}")
        own = "make_loader(dist.get_rank(), dist.get_world_size())"
        self._add("setup", f"loader = {'make_loader' if kind == 'function' else own}")

    def _stream(self, kind, size):
        asks = kind != "function" and self._often(0.5)
        shard = (
            "dist.get_rank() :: dist.get_world_size()" if asks else "self.rank :: self.world_size"
        )
        self._add(
            "definitions",
            f"""
            class Stream(IterableDataset):
                def __init__(self, rank, ranks):
                    self.rank, self.world_size, self.epoch = rank, ranks, 0

                def set_epoch(self, epoch):
                    self.epoch = epoch

                def __iter__(self):
                    return iter(data.roll(self.epoch, 0)[{shard}])
            """,
        )
        if kind != "stateful":
            return f"DataLoader(Stream(rank, ranks), {size})"
        if self._often(0.6):
            self._add("definitions", _CURSOR)
        self._add("definitions", "from torchdata.stateful_dataloader import StatefulDataLoader")
        return f"StatefulDataLoader(Stream(rank, ranks), {size})"

    def _optimizer(self):
        def make(name, parameters):
            kind, settings = self._random.choice(_OPTIMIZERS)
            if not self._is_sharded:
                return self._add("optimizers", f"{name} = {kind}({parameters}, {settings})")
            settings += ", max_norm=0.3" * self._often(0.3)
            settings += ", exact=True" * (self._often(0.3) and not self._is_one_batch)
            self._add("optimizers", f"{name} = ReplicaOptimizer({parameters}, {kind}, {settings})")

        rest = "[p for name, p in net.named_parameters() if not name.startswith('last')]"
        if self._adds_group:
            make("optimizer", rest)
            self._add(
                "between_runs",
                """
                if epoch == 0:
                    net.zero_grad()
                    optimizer.add_param_group({'params': list(net.last.parameters()), 'lr': 0.03})
                """,
            )
        elif self._often(0.2):
            make("optimizer", rest)
            make("second", "net.last.parameters()")
            self._optimizers.append("second")
        elif self._often(0.25):
            make(
                "optimizer",
                f"[{{'params': {rest}}}, {{'params': net.last.parameters(), 'lr': 0.01}}]",
            )
        else:
            make("optimizer", "model.parameters()")
        self.script.protected += self._optimizers[self._errs("unprotected optimizer") :]
        self.script.add_result("rates", "[each['lr'] for each in optimizer.param_groups]")

    def _scheduler(self):
        if self._adds_group or not self._often(0.6):
            if self._often(0.2):
                self._add("before_passes", "optimizer.param_groups[0]['lr'] = 0.05 / step.number")
            return
        self._has_scheduler = True
        self._add("optimizers", f"scheduler = lr_scheduler.{self._random.choice(_SCHEDULERS)}")
        if self._often(0.8):
            self.script.protected.append("scheduler")
        if not self._has_runs or self._often(0.6):
            self._after_update.insert(0, "scheduler.step()")
        elif self._often(0.7):
            self._add("between_runs", "scheduler.step()")
        else:
            self._section("scheduler.step()")

    def _section(self, *lines):
        name = f"section{len(self.script.sections)}"
        dies = "may_die(f'section after step {last_step}')"
        self._add("between_runs", "\n    ".join([f"def {name}():", *lines, dies]))
        self._add("between_runs", f"training.once({name})")
        self.script.sections += self._shape.last_steps

    def _passes(self):
        self._has_scaler = self._shape.parallelism == "ddp" and self._often(0.2)
        scaled = "loss"
        if self._has_scaler:
            self._add("setup", "scaler = torch.amp.GradScaler('cpu', 256.0, growth_interval=3)")
            self.script.protected += [] if self._errs("unprotected scaler") else ["scaler"]
            self.script.add_result("scale", "scaler.get_scale()")
            scaled = "scaler.scale(loss * (float('inf') if step.number == 4 else 1))"
        self._add("passes", "total = torch.zeros(())")
        if self._is_one_batch:
            weight = "" if self._errs("unweighted loss") else " * step.weight"
            lines = [
                "loss = loss_of(model, step.batch(loader))",
                f"({scaled}{weight}).backward()",
                "total += loss.detach() * len(step.microbatches)",
            ]
        else:
            lines = [
                "for batch in step.batches(loader):",
                "    loss = loss_of(model, batch)",
                f"    step.backward({scaled})",
                "    total += loss.detach()",
            ]
            if self._often(0.2) and not self._is_sharded:
                lines[2] = f"    ({scaled} * step.weight / len(step.microbatches)).backward()"
            if self._errs("all_reduce in the loop"):
                lines.append("    dist.all_reduce(torch.ones(1))")
        self._add("passes", "\n".join(lines))

    def _extras(self):
        if self._often(0.2) and not self._is_fsdp:
            self._add("setup", "average = optim.swa_utils.AveragedModel(net)")
            self._after_update.append("average.update_parameters(net)")
            self.script.protected += [] if self._errs("unprotected average") else ["average"]
            self.script.add_result("average", "[*weights(average), average.n_averaged]")
        if self._often(0.15):
            self._after_update.append("net.last.weight.detach().clamp_(-0.3, 0.3)")
        if self._errs("write before the commit point"):
            self._add("before_passes", "net.last.weight.detach().clamp_(-0.3, 0.3)")
        if self._often(0.35):
            self._add("setup", "log = Log()")
            self.script.protected.append("log")
            self.script.add_result("log", "[each for each, _ in log.lines]")
            line = f"log.lines.append((total.item(), 'x' * {self._random.choice([1, 20_000])}))"
            self._add("after_passes", "dist.all_reduce(total)")
            self._after_update.append(line) if self._often(0.5) else self._add("after_passes", line)
        if self._errs("late all_reduce"):
            self._after_update.append("dist.all_reduce(torch.ones(1))")

    def _step(self):
        random, names = self._random, self._optimizers
        if self._has_scaler:
            self._add("after_passes", *(f"scaler.unscale_({name})" for name in names))
        if self._often(0.3) and not self._is_sharded:
            self._add("after_passes", "nn.utils.clip_grad_norm_(model.parameters(), 0.3)")
        steps = [f"scaler.step({name})" if self._has_scaler else f"{name}.step()" for name in names]
        steps += ["scaler.update()"] * self._has_scaler
        to_none = "set_to_none=False" if self._often(0.2) and not self._is_sharded else ""
        owners = ["model"] if self._adds_group or self._often(0.2) else names
        clears = [f"{each}.zero_grad({to_none})" for each in owners]
        update = [*steps, *self._after_update, "may_die(f'update of step {step.number}')"]

        if not self._is_sharded and self._errs("gradients never cleared"):
            pass
        elif not self._has_scaler and self._errs("gradients carried between steps"):
            update = ["if step.number % 2 == 0:", *(f"    {each}" for each in update + clears)]
        elif not self._is_sharded and self._errs("zero_grad overtakes on_update"):
            update = [*(f"step.on_update(lambda: {each})" for each in steps), *clears]
        elif self._often(0.5):
            self._add("before_passes", *clears)
        else:
            update += clears

        logging = "logged.append(step.number)"
        if self._often(0.2) and not self._is_sharded and not self.script.mistake:
            update = ["@step.on_update", "def update():", *(f"    {each}" for each in update)]
            logging = f"step.on_commit(lambda: {logging})"
        elif self._often(0.1):
            update.insert(0, "step.commit()")
        self._add("update", "\n".join(update))
        self._add("logging", logging)
        random.shuffle(self.script.protected)
        self._add("protect", f"training.protect({', '.join(self.script.protected)})")

    def _between_runs(self):
        write = "net.last.weight.detach().mul_(0.5)"
        if self._often(0.2):
            self._section(write) if self._often(0.5) else self._add("between_runs", write)
        if self._often(0.1) and not self._is_fsdp:
            load = "net.middle.load_state_dict({'weight': torch.eye(6), 'bias': torch.zeros(6)})"
            self._add("between_runs", f"if epoch == 0: {load}")
        if self._often(0.1) and not self._is_sharded and not self._has_scheduler:
            self._section("optimizer.param_groups[0]['lr'] *= 0.5")
        if self._often(0.1) and not self._is_sharded:
            states = "optimizer.state[net.middle.bias].items()"
            self._add(
                "between_runs", f"for key, value in {states}: value *= 1 if key == 'step' else 0.5"
            )
        if self._often(0.1):
            self._add("between_runs", "dist.barrier()")
        if self._often(0.25):
            self._section(
                "model.eval()",
                "with torch.no_grad(): error = loss_of(model, data)",
                "dist.all_reduce(error)",
                "model.train()",
            )
        save = "torch.save(saved, f'weights{epoch}.pt')"
        if self._often(0.25):
            self._section("saved = weights(net)", f"if dist.get_rank() == 0: {save}")
        if not self._has_runs:
            return
        if not self._is_fsdp and self._errs("save between runs"):
            self._add("between_runs", "saved = [net.state_dict()['last.weight'].clone()]")
            self._add(
                "between_runs", "if dist.get_rank() == 0: torch.save(saved, f'weights-{epoch}.pt')"
            )
        if self._shape.parallelism != "fsdp" and self._errs("load on rank 0"):
            self._add("between_runs", f"if dist.get_rank() == 0 and epoch == 0: {write}")
        if self._errs("all_reduce between runs"):
            self._add("between_runs", "dist.all_reduce(torch.ones(1))")
        if not self._is_sharded and not self._is_fsdp and self._errs("step outside run"):
            self._add("between_runs", "net.zero_grad()", "net.last.bias.sum().backward()")
            self._add("between_runs", "optimizer.step()", "net.zero_grad()")

    def _ending(self):
        if self._is_fsdp:
            self._add("last_call", "training.once(lambda: results.update(weights=weights(net)))")
        else:
            self.script.add_result("weights", "weights(net)")

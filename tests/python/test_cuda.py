"""The back end on CUDA tensors: on a GPU if there is one, and as far as possible without."""

import array
import math

import pytest
import torch
from jobs import BUILD, ROOT, WORKERS, launch

from regroup import Options, UsageError, _core
from regroup.torch import ReplicaOptimizer, job, mpu
from regroup.torch._tensors import buffer
from regroup.torch.backend import _devices
from regroup.torch.training.optimizer import _rule

DOUBLES = BUILD / "tests/doubles/lib/libdevice_doubles.so"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no CUDA device")


def run_checks(folder, what, device):
    """Ranks share the first card, as those of `on_one_card` do."""
    script = [ROOT / "tests/gpu/torch_checks.py", what, "--device", device]
    start = "import os, sys; os.execv(sys.argv[1], [sys.argv[1], sys.executable, *sys.argv[2:]])"
    program = ["-c", start, ROOT / "tests/gpu/on_one_card", *script]
    return launch(folder, 2, *program, flags=["--max-restarts", 0]).log


def test_streams_futures_and_power_sgd(tmp_path, device):
    assert run_checks(tmp_path, "streams", device).count("have passed") == 2


def test_the_check_of_recoveries_works_on_the_host(tmp_path):
    program = ROOT / "tests/gpu/torch_recovery.py", BUILD / "bin/regroup", "--device", "cpu"
    flags = ["--spares", 1, "--warm-spares", "on", "--max-restarts", 0, "--checkpoint-dir", "saved"]
    outcome = launch(tmp_path, 3, *program, flags=flags)
    assert outcome.log.count("have passed") == 2
    assert {("replace", 3), ("shrink", 2)} <= set(outcome.journal.decisions)


def test_a_ddp_step_is_timed_beside_the_stock_back_end(tmp_path, device):
    assert "a DDP step takes" in run_checks(tmp_path, "timing", device)


@pytest.mark.skipif(not DOUBLES.exists(), reason="this build has no doubles of CUDA")
def test_a_handle_orders_streams_and_never_stops_the_host_on_the_doubles(tmp_path):
    libraries = {f"REGROUP_{name}_LIBRARY": str(DOUBLES) for name in ("CUDA", "NCCL", "NVML")}
    outcome = launch(
        tmp_path, 2, WORKERS / "on_doubles.py", flags=["--max-restarts", 0], variables=libraries
    )
    assert outcome.only("device") == 5  # That of the buffers, though none was made current.
    assert outcome.only("released") == [1]


def test_the_core_adds_the_squares_of_sums_in_place(backend):
    sums = torch.arange(3000.0)
    parts = [(100, buffer(sums[:2000])), (2100, buffer(sums[2000:]))]
    _, norm, _, _ = _core.summarize_step(job().world(), [7.0], parts, [], 1, 1.0, 0.0)
    assert norm == math.sqrt(7 + sum(each * each for each in range(3000)))
    doubles = [(0, _core.Buffer(array.array("d", [1])))]
    with pytest.raises(UsageError, match="must be float32, bfloat16 or int64"):
        _core.summarize_step(job().world(), [], doubles, [], 1, 1.0, 0.0)


def test_a_spare_that_fails_before_it_joins_uses_up_no_restart(tmp_path):
    """As one does that calls `torch.cuda.set_device` for a GPU that the node does not have."""
    script = """if True:
        import os, pathlib, time
        if os.environ["LOCAL_RANK"] == "2":
            pathlib.Path(f"spare-{os.getpid()}").touch()
            raise SystemExit(1)
        import regroup
        job = regroup.Job.join(regroup.Options.from_environment())
        while not list(pathlib.Path().glob("spare-*")):
            time.sleep(0.01)
        job.run(5, lambda step: None)
        job.finish()
    """
    settings = {"strategies": "retry,recover", "flags": ["--spares", 1, "--max-restarts", 1]}
    outcome = launch(tmp_path, 2, "-c", script, inject=["kill@rank=1,step=3"], **settings)
    assert outcome.journal.decisions == [("replace", 2)]
    assert len(list(tmp_path.glob("spare-*"))) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, {"amsgrad": True}, {"maximize": True}])
def test_the_fused_update_is_pytorchs_adamw(training, monkeypatch, dtype, settings):
    monkeypatch.setattr(_rule, "FUSED_DEVICES", ("cpu",))
    calls, apply = [], _core.apply_adamw
    monkeypatch.setattr(_core, "apply_adamw", lambda *a, **k: calls.append(apply(*a, **k)))
    torch.manual_seed(0)
    ours = [torch.randn(size, dtype=dtype, requires_grad=True) for size in (1500, 7, 33)]
    theirs = [each.detach().float().clone().requires_grad_() for each in ours]
    settings = settings | {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}

    def groups(parameters):
        return [{"params": parameters[:2]}, {"params": parameters[2:], "weight_decay": 0}]

    optimizer = ReplicaOptimizer(groups(ours), torch.optim.AdamW, **settings)
    reference = torch.optim.AdamW(groups(theirs), **settings)
    training.protect(optimizer)
    gradients = [[torch.randn_like(each) for each in ours] for _ in range(4)]

    def train(step):
        for index, (each, gradient) in enumerate(zip(ours, gradients[step.number - 1])):
            each.grad = None if (step.number, index) == (2, 1) else 2 * gradient
        optimizer.accumulate(step)
        optimizer.step()

    for number, terms in enumerate(gradients, 1):
        for index, (each, gradient) in enumerate(zip(theirs, terms)):
            each.grad = None if (number, index) == (2, 1) else gradient.float()
        reference.step()
    training.run(4, train)
    assert bool(calls) == (len(settings) == 4)
    for own, other in zip(ours, theirs):
        torch.testing.assert_close(own, other.to(dtype))


def test_symmetric_memory_is_refused(backend):
    from torch.distributed import _symmetric_memory

    with pytest.raises(UsageError, match="symmetric memory cannot survive"):
        _symmetric_memory.rendezvous(torch.zeros(4), torch.distributed.group.WORLD)


@pytest.fixture
def two_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,4")
    yield monkeypatch
    _devices.close()


def test_a_worker_names_its_device_so_that_it_can_be_kept_out(two_devices):
    two_devices.setenv("LOCAL_RANK", "1")
    options = Options()
    _devices.prepare(options)
    assert options.device == "cuda:4"


def test_a_spare_with_no_device_says_so_before_it_joins(two_devices):
    two_devices.setenv("LOCAL_RANK", "2")
    two_devices.setenv("LOCAL_WORLD_SIZE", "2")
    options = Options()
    options.rank = None
    _devices.prepare(options)
    assert options.device == "none"
    two_devices.setattr(torch.distributed, "is_initialized", lambda: False)
    two_devices.setattr(torch.distributed, "init_process_group", pytest.fail)
    with pytest.raises(UsageError, match="the CUDA devices are 0 to 1"):
        mpu.initialize()


@needs_gpu
@pytest.mark.parametrize("script", ["trainer", "trainer-float16", "trainer-fsdp2", "lightning"])
def test_a_framework_ends_on_the_fault_free_bits_on_a_gpu(tmp_path, script):
    def train(name, *faults):
        program = "-m", "regroup.auto", WORKERS / "frameworks.py", script
        settings = {"strategies": "retry,recover", "variables": {"TEST_DEVICE": "cuda"}}
        outcome = launch(tmp_path / name, 2, *program, inject=faults, **settings)
        assert len(outcome.reports) == 2 and "NOT protected" not in outcome.log
        return {each["rank"]: each["bits"] for each in outcome.reports}

    faults = "abort@rank=0,step=3,point=vote", "kill@rank=1,step=6,point=vote"
    assert train("killed", *faults) == train("fault_free")


def train_vision(folder, *arguments, **settings):
    program, variables = [WORKERS / "vision.py", *arguments], {"TEST_DEVICE": "cuda"}
    outcome = launch(
        folder, 3, *program, strategies="retry,recover", variables=variables, **settings
    )
    assert len(outcome.reports) == 3
    return {each["rank"]: each["bits"] for each in outcome.reports}, outcome.journal


@needs_gpu
@pytest.mark.parametrize("variant", ["plain", "compile", "side-stream"])
def test_mixed_precision_ends_on_the_fault_free_bits_on_a_gpu(tmp_path, variant):
    faults = ["abort@rank=0,step=3,op=all_reduce", "kill@rank=1,step=7,point=update"]
    killed, _ = train_vision(tmp_path / "killed", variant, inject=faults)
    audited, journal = train_vision(tmp_path / "audited", variant, flags=["--audit-every", 1])
    assert killed == audited and journal.causes == []


@needs_gpu
def test_atomic_additions_get_no_gpu_blamed(tmp_path):
    _, journal = train_vision(tmp_path, "atomics", flags=["--audit-every", 1])
    assert journal.causes == []

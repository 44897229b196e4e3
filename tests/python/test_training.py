"""Training through faults, in real processes."""

import itertools

import pytest
from jobs import WORKERS, launch


def bits_by_rank(outcome):
    return {report["rank"]: report["bits"] for report in outcome.reports}


@pytest.fixture(scope="module")
def fault_free(device, tmp_path_factory):
    outcome = launch(tmp_path_factory.mktemp("fault_free"), 2, WORKERS / "replicated.py")
    assert outcome.only("scale") == 2.0**20
    bits = bits_by_rank(outcome)
    assert bits[0][-1] != bits[1][-1]
    return bits


def test_ddp_ends_on_the_same_bits_through_replacements_and_retries(fault_free, device, tmp_path):
    faults = [
        "kill@rank=1,op=all_gather,step=1",  # In the start-up collectives.
        "abort@rank=0,step=1,point=vote",
        "kill@rank=0,step=3,op=all_reduce,group=world",  # In the backward pass.
        "abort@rank=1,step=4,op=all_reduce",
        "abort@rank=1,step=5,point=voted",
        "abort@rank=0,step=7,point=section",
        f"bitflip@rank=1,step=8,state=optimizer/{device}/float32",
        "kill@rank=1,step=10,point=update",
    ]
    outcome = launch(
        tmp_path, 2, WORKERS / "replicated.py", inject=faults, strategies="retry,recover"
    )
    assert bits_by_rank(outcome) == fault_free


def test_ddp_resumes_from_an_emergency_checkpoint(fault_free, tmp_path):
    job = (tmp_path, 2, WORKERS / "replicated.py")
    settings = {"strategies": "dump", "flags": ["--checkpoint-dir", tmp_path / "saved"]}
    launch(*job, inject=["kill@rank=0,step=9,op=all_reduce"], status=75, **settings)
    assert bits_by_rank(launch(*job, **settings)) == fault_free


def test_a_resize_keeps_the_gradient_scale_and_exact_mode_the_bits(device, tmp_path):
    """The worker itself compares its weights with a serial run's."""
    resized = launch(
        tmp_path / "resized",
        3,
        WORKERS / "elastic.py",
        inject=[
            "bitflip@rank=2,step=2,state=optimizer2/exp_avg",
            "kill@rank=0,step=4,op=all_reduce,group=dp",
        ],
        strategies="retry,elastic-training",
        flags=["--spares", 1, "--max-restarts", 0],
    )
    sizes = resized.only("sizes")
    assert [size for size, _ in itertools.groupby(sizes)] == [3, 2, 3]
    assert len(resized.reports) == 3
    assert resized.only("rounded")
    alone = launch(tmp_path / "alone", 1, WORKERS / "elastic.py", len(sizes))
    assert resized.only("exact") == alone.only("exact")


def test_hybrid_sharding_recovers_onto_a_spare_and_then_shrinks(device, tmp_path):
    fault_free = launch(tmp_path / "fault_free", 4, WORKERS / "hybrid.py")
    faults = [
        "abort@rank=3,step=2,op=all_gather",
        "kill@rank=1,step=4,op=reduce_scatter",
        "kill@rank=0,step=8,op=reduce_scatter",
    ]
    flags = ["--spares", 1, "--max-restarts", 0]
    outcome = launch(tmp_path / "killed", 4, WORKERS / "hybrid.py", inject=faults, flags=flags)
    assert ("replace", 4) in outcome.journal.decisions
    assert outcome.only("bits") == fault_free.only("bits")
    assert outcome.only("world") == 2
    assert outcome.only("weights") == pytest.approx(fault_free.only("weights"), abs=1e-5)

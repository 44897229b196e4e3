"""The torch.distributed back end by itself."""

import subprocess
import sys

import pytest
import torch
from jobs import BUILD, WORKERS, clean_environment, launch

COMPARED = """barrier all_reduce all_reduce_coalesced broadcast all_gather all_gather_into_tensor
    _all_gather_base all_gather_coalesced reduce reduce_scatter reduce_scatter_tensor
    _reduce_scatter_base gather scatter all_to_all all_to_all_single uneven_all_to_all ring
    coalescing_manager objects reductions sparse futures device_mesh ddp ddp_power_sgd fsdp"""


@pytest.fixture(scope="module")
def verdicts(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("collectives")
    outcome = launch(folder, 4, WORKERS / "collectives.py", flags=["--max-restarts", 0])
    assert len(outcome.reports) == 4
    return [item for report in outcome.reports for item in report["verdicts"].items()]


@pytest.mark.parametrize("call", COMPARED.split())
def test_gives_what_gloo_gives(verdicts, call):
    if call in ("reductions", "fsdp") and torch.__version__ < "2.9":
        pytest.skip("this PyTorch's Gloo sums in reduce_scatter_tensor, whatever the operation")
    ours = [(key, verdict) for key, verdict in verdicts if key.split("/")[0] == call]
    assert ours
    assert [f"{key}: {verdict}" for key, verdict in ours if verdict != "same"] == []


def test_a_fault_in_backward_names_the_culprit_and_ends_the_job(tmp_path):
    outcome = launch(tmp_path, 2, WORKERS / "unprotected.py", status=1)
    # PyTorch wraps StepAborted in a RuntimeError only if the all_reduce had already started.
    survivors = [line for line in outcome.log.splitlines() if line.startswith("[1]")]
    assert any("rank 0" in line and "StepAborted" in line for line in survivors)
    assert ("died", 0, 1) in outcome.journal.events(
        "coordinator", "faulted", "cause", "rank", "member"
    )
    assert outcome.reports == []


def test_groups_outlive_a_recovery_with_no_launcher(tmp_path):
    environment = clean_environment() | {"PYTHONPATH": str(BUILD / "python")}
    command = [sys.executable, WORKERS / "spawned.py"]
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=120, check=True)
    reports = [path.read_text() for path in tmp_path.glob("*.json")]
    assert reports == ['{"total": 21, "world": 2}'] * 2

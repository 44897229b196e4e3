"""The fine-tuning example, and the change that docs/pytorch.md shows."""

import re

import pytest
from jobs import ROOT, launch
from workers.ports import reserve_port

KILL = {"inject": ["kill@rank=1,step=5,op=all_reduce"], "strategies": "recover"}


@pytest.fixture
def gloo():
    """`regroup run` gives each worker its rank. Gloo also wants an address to meet at."""
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}


def losses(outcome):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", outcome.log)]


def test_fine_tuning_with_a_replaced_worker_follows_plain_ddp(tmp_path, gloo):
    example = [tmp_path, 2, ROOT / "examples/torch/finetune.py", ROOT / "LICENSE"]
    example += ["--model", "tiny", "--steps", 20, "--lr", 0.01]
    plain = launch(*example, "--backend", "gloo", variables=gloo)
    killed = launch(*example, **KILL)
    assert len(losses(plain)) == 20 and losses(plain)[-1] < losses(plain)[0] - 1
    assert losses(killed) == losses(plain)
    # A sum of two terms has no order, so even Gloo's bits are the fault-free ones.
    weights = re.findall(r"weights (\w+)", plain.log + killed.log)
    assert len(weights) == 4 and len(set(weights)) == 1


def test_fine_tuning_through_a_shrink_follows_plain_ddp(tmp_path, gloo):
    example = [tmp_path, 3, ROOT / "examples/torch/finetune.py", ROOT / "LICENSE"]
    example += ["--model", "tiny", "--steps", 20, "--lr", 0.003, "--no-dropout"]
    plain = launch(*example, "--backend", "gloo", variables=gloo)
    shrunk = launch(*example, inject=KILL["inject"], flags=["--max-restarts", 0])
    assert "step 5: loss" in shrunk.log and shrunk.log.count("on 2 ranks") == 16
    assert losses(shrunk) == pytest.approx(losses(plain), abs=1e-4)


def test_the_documented_change(tmp_path, gloo):
    text = (ROOT / "docs/pytorch.md").read_text()
    lines = re.search(r"```diff\n(.*?)```", text, re.DOTALL)[1].splitlines()
    assert sum(line.startswith("+") for line in lines) <= 10
    for name, other in (("before.py", "+"), ("after.py", "-")):
        kept = [line[1:] for line in lines if not line.startswith(other)]
        (tmp_path / name).write_text("\n".join(kept))
    # Gloo's threads outlive destroy_process_group() here, and one that frees a tensor while the
    # interpreter shuts down aborts the process. So the script on Gloo skips that shutdown.
    with (tmp_path / "before.py").open("a") as script:
        script.write("\nimport os\nos._exit(0)\n")

    before = launch(tmp_path, 2, "before.py", variables=gloo)
    shrunk = launch(tmp_path, 3, "after.py", inject=KILL["inject"], flags=["--max-restarts", 0])
    for outcome in (before, shrunk):
        errors = [float(error) for error in re.findall(r"error (\S+)$", outcome.log, re.MULTILINE)]
        assert len(errors) == 2 and errors[0] == errors[1] < 0.01

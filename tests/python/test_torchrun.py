"""`regroup run`, given the command lines and variables that people give torchrun."""

import contextlib
import ipaddress
import json
import os
import re
import subprocess
import sys

import pytest
from jobs import BUILD, clean_environment

# A loopback address of this process's own, where no other test can have taken a port.
HOST = str(ipaddress.ip_address("127.64.0.0") + os.getpid())

SCRIPT = """
import json, os, sys
import regroup

with regroup.Job.join() as job:
    job.world().barrier()
    print(json.dumps({**os.environ, "argv": sys.argv[1:], "size": job.world_size}))
    print("errors of", os.environ["LOCAL_RANK"], file=sys.stderr)
"""


@pytest.fixture
def run(tmp_path):
    """Runs several launchers at once. Gives what each worker has printed, and all the output."""
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(*lines, status=0, **variables):
        environment = clean_environment() | {
            "PYTHONPATH": str(BUILD / "python"),
            "PYTHON_EXEC": sys.executable,
            "REGROUP_JOB_KEY": "0123456789abcdef",
            "REGROUP_JOIN_TIMEOUT": "60s",
        }
        environment.pop("OMP_NUM_THREADS", None)
        with contextlib.ExitStack() as stack:
            launchers = [
                stack.enter_context(
                    subprocess.Popen(
                        [BUILD / "bin/regroup", "run", *line.split()],
                        cwd=tmp_path,
                        env=environment | variables,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        text=True,
                    )
                )
                for line in lines
            ]
            output = "".join(each.communicate()[0] for each in launchers)
        print(output)
        assert [each.returncode for each in launchers] == [status] * len(lines)
        return [
            json.loads(each) for each in re.findall(r"^[^{\n]*({\".*})$", output, re.MULTILINE)
        ], output

    return run


@pytest.mark.parametrize(
    "line",
    [
        "--nproc_per_node=2 train.py",
        "--standalone --nproc-per-node 2 -m train",
        f"--nproc-per-node 2 --no-python {sys.executable} train.py",
        "--nnodes=1 --nproc_per_node=2 --rdzv_backend=c10d --rdzv_endpoint=localhost:0 train.py",
    ],
    ids=["script", "module", "program", "c10d"],
)
def test_the_scripts_own_flags_are_left_alone(run, line):
    workers, _ = run(f"{line} --lr 3 -n 7 --help")
    assert sorted(each["RANK"] for each in workers) == ["0", "1"]
    for each in workers:
        assert each["argv"] == ["--lr", "3", "-n", "7", "--help"]
        assert (each["OMP_NUM_THREADS"], each["PYTHONUNBUFFERED"]) == ("1", "1")
        assert "TORCHELASTIC_RUN_ID" in each


def test_flags_come_from_variables_unless_they_are_typed(run):
    workers, _ = run("--role typed train.py", PET_NPROC_PER_NODE="3", PET_ROLE="set")
    assert [(each["size"], each["ROLE_NAME"]) for each in workers] == [(3, "typed")] * 3


def test_cpu_means_a_worker_for_each_core(run):
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores := os.sched_getaffinity(0))
        os.sched_setaffinity(0, sorted(cores)[:2])
        assert len(run("--nproc-per-node cpu train.py")[0]) == min(2, len(cores))


def test_nodes_with_no_ranks_meet_at_the_endpoint(run):
    line = f"--nnodes 2 -n 2 --rdzv-backend c10d --rdzv-endpoint {HOST}:29400 --rdzv-id 7 train.py"
    workers, _ = run(line, line)
    assert sorted((each["RANK"], each["GROUP_RANK"], each["size"]) for each in workers) == [
        (str(rank), str(rank // 2), 4) for rank in range(4)
    ]


def test_an_elastic_job_starts_with_the_nodes_that_have_come(run):
    line = f"--nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint {HOST}:29400"
    workers, _ = run(f"{line} --rdzv-conf last_call_timeout=1 train.py")
    assert [each["size"] for each in workers] == [1]


def test_jobs_on_neighbouring_ports_do_not_collide(run):
    lines = [
        f"--nnodes 2 --node-rank {node} --master-addr {HOST} --master-port {port} train.py"
        for port in (29500, 29501)
        for node in (0, 1)
    ]
    workers, _ = run(*lines)
    assert sorted((each["MASTER_PORT"], each["size"]) for each in workers) == [
        *[("29500", 2)] * 2,
        *[("29501", 2)] * 2,
    ]


def test_redirects_and_tee_write_files(run, tmp_path):
    workers, output = run("-n 2 --log-dir logs --redirects 0:2 --tee 1 train.py")
    assert len(workers) == 2 and "errors of 1" in output and "errors of 0" not in output
    [errors] = tmp_path.glob("logs/*/attempt_0/*/stderr.log")
    assert errors.parent.name == "0" and "errors of 0" in errors.read_text()
    outputs = sorted(tmp_path.glob("logs/*/attempt_0/*/stdout.log"))
    assert [json.loads(each.read_text())["LOCAL_RANK"] for each in outputs] == ["0", "1"]


def test_a_flag_that_cannot_apply_says_so(run):
    assert "--monitor-interval has no effect" in run("--monitor-interval 5 train.py")[1]


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("train.py", {"SLURM_STEP_NUM_NODES": "2"}, "would train alone"),
        ("--nnodes 2 train.py", {}, "--node-rank"),
        ("--nnodes 2 --rdzv-backend c10d train.py", {}, "--rdzv-endpoint"),
        ("--standalone --nnodes 2 train.py", {}, "--standalone is for one node"),
        ("missing.py", {}, "no script"),
        ("-m --no-python train", {}, "--no-python"),
        ("train.py", {"PET_NPROC_PER_NODE": "many"}, "many"),
    ],
)
def test_mistakes_are_refused(run, line, variables, message):
    assert message in run(line, status=2, **variables)[1]

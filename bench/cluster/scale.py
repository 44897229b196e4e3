"""usage: python3 bench/cluster/scale.py [RANKS...]

Runs jobs with eight ranks on each of many hosts, which are network namespaces, and prints what a
rank costs. Each job then loses a host. It needs root, and touches no real network.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build/bin"
RANKS_A_HOST = 8
VOTES = 100
STEPS = 7
MTU = 65000  # So that a TCP segment is a message, unless the message is larger.
TIMEOUT_S = 600
ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def shell(script: str) -> str:
    return subprocess.check_output(["sh", "-ec", script], text=True)


def wait_for(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"no {what} in {TIMEOUT_S} s:\n{Path('output').read_text()[-4000:]}")
        time.sleep(0.05)


class Job:
    """A job with one launcher on each host."""

    def __init__(self, hosts: int, timeout: str, *command: object) -> None:
        self.hosts = hosts
        self.launchers = []
        flags = ["--nnodes", hosts, "-n", RANKS_A_HOST, "--master-addr", "10.77.0.1"]
        flags += ["--checkpoint-dir", tempfile.mkdtemp(dir="."), "--heartbeat-timeout", timeout]
        with Path("output").open("w") as output:
            for host in range(hosts):
                words = ["ip", "netns", "exec", f"h{host}", "prlimit", "--nofile=1024:1024"]
                words += ["env", f"REGROUP_HOST_ID=host{host}", str(BIN / "regroup"), "run"]
                words += map(str, ["--node-rank", host, *flags, "--", *command])
                self.launchers.append(subprocess.Popen(words, stdout=output, stderr=output))

    def workers(self) -> list[int]:
        children = (Path(f"/proc/{p.pid}/task/{p.pid}/children") for p in self.launchers)
        return [int(pid) for each in children for pid in each.read_text().split()]

    def segments(self) -> int:
        """The number of TCP segments with data that all hosts have sent."""
        total = 0
        for launcher in self.launchers:
            names, values = Path(f"/proc/{launcher.pid}/net/netstat").read_text().splitlines()[:2]
            total += int(values.split()[names.split().index("TCPOrigDataSent")])
        return total

    def sockets(self) -> list[int]:
        def count(pid: int) -> int:
            return sum(
                "socket:" in os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()
            )

        return [count(pid) for pid in self.workers()]

    def memory(self) -> float:
        """The median memory of a rank in MiB, including its share of shared memory."""
        texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.workers())
        return statistics.median(int(each.split("Pss:")[1].split()[0]) for each in texts) / 1024

    def switch_off(self, host: int) -> None:
        shell(f"ip link set p{host} down")
        pids = [int(pid) for pid in shell(f"ip netns pids h{host}").split()]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                os.kill(pid, number)
        self.launchers.pop(host).wait()

    def finish(self) -> None:
        statuses = [each.wait(TIMEOUT_S) for each in self.launchers]
        if any(statuses):
            sys.exit(f"the nodes exited with {statuses}:\n{Path('output').read_text()[-4000:]}")


def measure_votes(hosts: int) -> list[object]:
    job = Job(hosts, "60s", BIN / "regroup-bench-vote", VOTES)
    counts = []
    for mark in ("begun", "ended"):
        wait_for(mark, lambda: mark in Path("output").read_text())  # noqa: B023
        counts.append((job.segments(), time.monotonic(), job.sockets()))
        Path(mark).touch()
    job.finish()
    (first, began, _), (last, ended, sockets) = counts
    took = f"{1000 * (ended - began) / VOTES:.1f}"
    return [round((last - first) / VOTES), took, f"{statistics.median(sockets):g} ({max(sockets)})"]


def measure_training(hosts: int) -> list[object]:
    ranks = hosts * RANKS_A_HOST
    train = [BIN / "regroup-train", "--data", ROOT / "LICENSE", "--steps", STEPS, "--exact"]
    train += ["--microbatches", str(ranks)]
    subprocess.run([*map(str, train), "--save", "expected"], stdout=subprocess.DEVNULL, check=True)
    job = Job(hosts, "15s", *train, "--log-dir", "logs", "--save", "result")

    def records() -> list[dict[str, int]]:
        texts = (each.read_text() for each in Path("logs").glob("*.jsonl"))
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def signal_all(number: int) -> None:
        for pid in job.workers():
            os.kill(pid, number)

    def held_after(step: int) -> tuple[int, int]:
        wait_for(f"step {step}", lambda: any(each["step"] >= step for each in records()))
        signal_all(signal.SIGSTOP)
        return max(each["step"] for each in records()), job.segments()

    first, before = held_after(1)
    signal_all(signal.SIGCONT)
    last, after = held_after(first + 2)
    sockets, memory = job.sockets(), job.memory()
    job.switch_off(0)
    signal_all(signal.SIGCONT)
    job.finish()
    finishers = {each["world"] for each in records() if each["step"] == STEPS}
    is_right = Path("result").read_bytes() == Path("expected").read_bytes()
    if finishers != {ranks - RANKS_A_HOST} or not is_right:
        sys.exit(f"{finishers} ranks have finished, on {'the same' if is_right else 'other'} bits")
    return [
        f"{round((after - before) / (last - first)):,}",
        f"{statistics.median(sockets):g} ({max(sockets)})",
        f"{memory:.0f}",
    ]


def measure(ranks: int) -> None:
    """Builds the hosts and prints one row. It must run in the namespaces that ISOLATE makes."""
    hosts = ranks // RANKS_A_HOST
    script = "mount -t tmpfs tmpfs /run; ip link set lo up; ip link add switch up type bridge\n"
    for host in range(hosts):
        script += f"""ip netns add h{host}
            ip link add p{host} up mtu {MTU} master switch type veth peer name wire netns h{host}
            ip -n h{host} link set lo up; ip -n h{host} link set wire up mtu {MTU}
            ip -n h{host} address add 10.77.0.{host + 1}/24 dev wire\n"""
    shell(script)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        cells = [ranks, hosts, *measure_votes(hosts), *measure_training(hosts)]
    print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    if os.getpid() == 1:
        return measure(int(sys.argv[1]))
    sizes = sys.argv[1:] or ["32", "64", "128", "256"]
    if not all(each.isdigit() and int(each) in range(24, 2001, RANKS_A_HOST) for each in sizes):
        sys.exit(__doc__)
    print("Ranks, hosts; a vote's segments, ms and sockets; a step's segments, sockets and MiB")
    for ranks in sizes:
        subprocess.run([*ISOLATE, sys.executable, __file__, ranks], check=True)
    return None


if __name__ == "__main__":
    main()

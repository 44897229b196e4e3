"""Runs real jobs, and asks the commands about them."""

import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
import unittest
from collections.abc import Callable
from typing import TypeVar

from support import BUILD, HOSTILE, REGROUP, ROOT, TIMEOUT_S, Case, Json

WORKER = BUILD / "tests" / "bin" / "reports_worker"
PROMTOOL = shutil.which("promtool") or shutil.which(ROOT / ".deps/promtool/usr/bin/promtool")

T = TypeVar("T")


def wait_for(what: str, look: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + TIMEOUT_S
    while not (found := look()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return found


class Incidents(Case):
    def train(self, flags: str, inject: str = "", status: int = 0, name: str = "loss") -> str:
        self.environment["REGROUP_INJECT"] = inject
        result = self.attempt("run", "--max-restarts", 0, *flags.split(), "--", WORKER, 30, name)
        self.assertEqual(result.returncode, status, result.stderr)
        for fault in filter(None, inject.split(";")):
            self.assertIn(f"injecting {fault}", result.stderr)
        return result.stderr

    def test_each_fault_is_explained(self) -> None:
        faults = "bitflip@rank=1,step=5;kill@rank=2,step=10,op=all_reduce,group=dp"
        self.environment["REGROUP_HOST_ID"] = "node 1"
        self.train("-n 3 --run-dir run", faults)
        memory, death = self.incidents()
        self.assert_has(memory, step=5, cause="memory", culprits=[1], strategy="repair")
        self.assert_has(death, step=10, cause="died", culprits=[2], strategy="shrink", world=2)
        self.assert_has(death, steps_redone=1, outcome="recovered")
        self.assertGreater(min(memory["bytes_repaired"], death["bytes_repaired"]), 0)
        phases = ["detect", "stop", "agree", "rebuild", "repair", "resume"]
        self.assertEqual(list(death["phases"]), phases)
        self.assert_has(death["faults"][0], host="node 1", member=3)

        ring = json.loads(self.regroup("flight", "run", "--member", 3, "--json", "--last", 2048))
        self.assertEqual({each["step"] for each in ring["operations"]} - {0}, set(range(1, 11)))
        self.assert_has(
            ring["operations"][-1], operation="all_reduce", group="dp", outcome="pending"
        )
        self.assertRegex(self.regroup("flight", "run", "--rank", 2), r"dp .* all_reduce .* pending")

        events = self.events()
        losses = [each["args"]["value"] for each in events if each["name"] == "loss"]
        self.assertEqual(losses, list(range(1, 31)))
        ends: dict[int, int] = {}
        for each in (each for each in events if each["ph"] == "X"):
            self.assertGreaterEqual(round(1000 * each["ts"]), ends.get(each["tid"], 0), each)
            ends[each["tid"]] = round(1000 * (each["ts"] + each["dur"]))

    def test_the_phases_of_a_hang_add_up_to_the_stall(self) -> None:
        self.environment["REGROUP_HEARTBEAT_TIMEOUT"] = "2s"
        self.train("-n 2 --op-timeout 1s --run-dir run", "hang@rank=1,step=10")
        (incident,) = self.incidents()
        self.assert_has(incident, step=10, cause="hung", culprits=[1])
        self.assertIn("#0", incident["faults"][0]["stack"])
        starts = {each["name"]: each["ts"] for each in self.events() if each["ph"] == "X"}
        self.assertGreater(incident["seconds"], 0.9)
        self.assertLess(incident["seconds"], (starts["step 11"] - starts["step 9"]) / 1e6)

    def test_a_folder_that_was_cut_off_gives_a_report(self) -> None:
        self.train("-n 2 --spares 1 --run-dir run", "kill@rank=0,step=10", name=HOSTILE)
        self.assert_has(self.incidents()[0], culprits=[0], strategy="replace")
        self.assertIn(HOSTILE, self.page().text)
        self.assertIn(HOSTILE, [each["name"] for each in self.events()])

        whole = {path: path.read_bytes() for path in sorted(self.trace.iterdir())}
        for path, data in whole.items():
            path.write_bytes(data[:-7])
        self.assert_has(self.incidents()[0], culprits=[0], step=10)
        generator = random.Random(1)
        for _ in range(15):
            for path, data in whole.items():
                path.write_bytes(data[: int(len(data) * generator.random() ** 2)])
            self.incidents()
            self.events()
            self.assertIn("Goodput", self.page().text)

    def test_a_job_that_stops_and_resumes_has_one_history(self) -> None:
        self.environment["HIGH_AVAILABILITY"] = "dump"
        flags = "-n 2 --run-dir run --checkpoint-dir saved"
        self.train(flags, "kill@rank=1,step=10", status=75)
        self.train(flags)
        (incident,) = self.incidents()
        self.assert_has(incident, step=10, culprits=[1], strategy="last gasp", outcome="ended")
        self.assertRegex(self.regroup("explain", "run"), "up to step 30.*finished")
        self.assertEqual(self.page().count("lane"), 4)

    def test_a_job_with_no_run_folder_has_a_record_for_a_while(self) -> None:
        for _ in range(10):
            self.regroup("run", "-n", 1, "--", "true")
        self.assertIn("regroup explain", self.train("-n 2", "kill@rank=1,step=3"))
        self.assertIn("rank 1 died in step 3", self.regroup("explain"))
        self.assertEqual(len(list(self.folder.glob("regroup-*/*"))), 8)


class Running(Case):
    """Has a job of three ranks and a spare, whose names need escaping in every format."""

    def start(self, name: str, *words: object) -> "subprocess.Popen[bytes]":
        with open(self.folder / name, "wb") as log:
            process = subprocess.Popen(
                [REGROUP, *map(str, words)],
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
            )
        self.addCleanup(process.wait, TIMEOUT_S)
        self.addCleanup(process.send_signal, signal.SIGINT)
        return process

    def port_in(self, name: str) -> int:
        def look() -> re.Match[str] | None:
            return re.search(r"http://127\.0\.0\.1:(\d+)/", (self.folder / name).read_text())

        return int(wait_for("the metrics' address", look)[1])

    def status(self, **wanted: object) -> Json:
        def look() -> Json:
            status = json.loads(self.attempt("status", "run", "--json").stdout or "{}")
            return status.get("step", 0) > 0 and wanted.items() <= status.items() and status

        return wait_for(f"the status {wanted}", look)

    def get(self, port: int, path: str = "/metrics") -> tuple[int, str]:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
        self.addCleanup(connection.close)
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()

    def scrape(self, port: int, part: str) -> str:
        return wait_for(part, lambda: text if part in (text := self.get(port)[1]) else None)

    def setUp(self) -> None:
        super().setUp()
        self.environment |= {"REGROUP_HOST_ID": HOSTILE, "REGROUP_HEARTBEAT_TIMEOUT": "5s"}
        flags = ["-n", 3, "--spares", 1, "--max-restarts", 0, "--run-dir", "run", "--metrics", 0]
        self.job = self.start("job", "run", *flags, "--", WORKER, 0, HOSTILE)
        self.port = self.port_in("job")


class Live(Running):
    def test_status_and_metrics_follow_a_job_to_its_end(self) -> None:
        status = self.status(state="training", spares=1)
        self.assert_has(status, world=3, member_losses=1, host_losses=0, generation=0)
        self.assertEqual(status["mesh"]["dp"], 3)
        victim = next(each for each in status["members"] if each["rank"] == 1)
        self.assert_has(victim, host=HOSTILE, state="training")
        fields = {"member", "device", "step", "silence", "phase", "late", "late_in"}
        self.assertLessEqual(fields, victim.keys())
        self.assert_has(status, format="regroup-status", version=1, wanted_world=3)
        self.assertLessEqual({"faults", "last_fault", "recovery_time"}, status.keys())
        text = self.regroup("status", "run")
        self.assertRegex(text, "can lose +any 1 member")
        self.assertEqual(len(text.partition("RANK")[2].splitlines()), 5)

        self.scrape(self.port, 'regroup_faults_total{cause="died"} 0')
        self.assertEqual(self.get(self.port, "/")[0], 404)
        self.assertIn("in use", self.refusal(1, "metrics", "run", "--listen", self.port))
        exporter = self.start("exporter", "metrics", "run", "--listen", 0)
        watch = self.start("watch", "status", "run", "--watch", "--json", "--interval", "20ms")
        wait_for("the first status", (self.folder / "watch").read_text)

        os.kill(victim["pid"], signal.SIGKILL)
        self.status(state="training", spares=0, world=3, recoveries=1)
        self.scrape(self.port, 'regroup_faults_total{cause="died"} 1')
        self.scrape(self.port_in("exporter"), "regroup_recoveries_total 1")
        self.assertIn("regroup_spares 0", self.regroup("metrics", "run"))
        wait_for("the incident", lambda: [i for i in self.incidents() if i["culprits"] == [1]])
        wait_for("the watch", lambda: '"recoveries":1' in (self.folder / "watch").read_text())

        (self.folder / "finish").touch()
        self.assertEqual((self.job.wait(TIMEOUT_S), watch.wait(TIMEOUT_S)), (0, 0))
        seen = [json.loads(line) for line in (self.folder / "watch").read_text().splitlines()]
        self.assertEqual((seen[0]["generation"], seen[-1]["generation"]), (0, 1))
        self.scrape(self.port_in("exporter"), "regroup_up 0")
        exporter.terminate()
        self.assertEqual(exporter.wait(TIMEOUT_S), 0)


@unittest.skipUnless(PROMTOOL, "there is no promtool; scripts/setup test unpacks it")
class Promtool(Running):
    def test_the_metrics_pass_and_names_stay_labels(self) -> None:
        text = self.scrape(self.port, "regroup_member_phase{")
        command = [str(PROMTOOL), "check", "metrics"]
        result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        self.assertEqual((result.returncode, result.stdout + result.stderr), (0, b""))
        # The format's three escapes are JSON's too.
        for label in ("host", "phase"):
            values = re.findall(rf',{label}=("(?:[^"\\\n]|\\.)*")', text)
            self.assertEqual({json.loads(value) for value in values}, {HOSTILE})

"""What the tests of the reporting commands have in common."""

import json
import os
import subprocess
import tempfile
import unittest
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_TREE", ROOT / "build"))
REGROUP = BUILD / "bin" / "regroup"
TIMEOUT_S = 60

# Unescaped, this text would end a string, an attribute, an element, a label and a line.
HOSTILE = '"\'></div><script>alert(1)</script>&amp; é \\n\\\n} x{y="1"} 2 {0} %s'

Json = Any


class Page(HTMLParser):
    """A report, as a browser would take it apart."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.elements: list[tuple[str, dict[str, str | None]]] = []
        self.text = ""
        self.feed(source)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data: str) -> None:
        self.text += data

    def count(self, style: str) -> int:
        return sum(style in (found.get("class") or "").split() for _, found in self.elements)

    def is_inert(self) -> bool:
        """Whether the page can neither run nor load anything."""
        harmless = {"class", "style", "title", "id", "d", "role", "aria-label", "viewbox", "href"}
        harmless |= {"lang", "charset", "http-equiv", "content", "name", "preserveaspectratio"}
        return all(
            tag not in {"script", "link", "img", "iframe"}
            and found.keys() <= harmless
            and (found.get("href") or "#").startswith("#")
            for tag, found in self.elements
        )


class Case(unittest.TestCase):
    """Runs commands in a temporary folder, where the job's run folder is "run"."""

    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="regroup reports ")
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.trace = self.folder / "run" / "trace"
        theirs = ("REGROUP_", "HIGH_AVAILABILITY", "RANK", "WORLD_SIZE", "MASTER_")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(theirs)}
        self.environment |= {"TMPDIR": scratch.name, "REGROUP_HEARTBEAT_TIMEOUT": "30s"}

    def attempt(self, *words: object) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [REGROUP, *map(str, words)],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            encoding="utf-8",
            timeout=TIMEOUT_S,
            check=False,
        )

    def regroup(self, *words: object) -> str:
        result = self.attempt(*words)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def refusal(self, status: int, *words: object) -> str:
        result = self.attempt(*words)
        self.assertEqual(result.returncode, status, result.stderr)
        return result.stderr

    def incidents(self, *flags: str) -> list[Json]:
        return list(json.loads(self.regroup("explain", "run", "--json", *flags)))

    def page(self) -> Page:
        page = Page(self.regroup("report", "run", "-o", "-"))
        self.assertTrue(page.is_inert())
        return page

    def events(self) -> list[Json]:
        return list(json.loads(self.regroup("trace", "run", "-o", "-"))["traceEvents"])

    def assert_has(self, found: Json, **wanted: object) -> None:
        self.assertEqual({key: found[key] for key in wanted}, wanted, found)

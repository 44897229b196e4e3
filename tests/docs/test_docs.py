"""Checks the samples and links in the project's Markdown pages against the product."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = Path(os.environ.get("BUILD_TREE", ROOT / "build"))
README = ROOT / "README.md"
OUTSIDE_DOCS = ["CHANGELOG.md", "STATUS.md", "bench/RESULTS.md", "examples/train/README.md"]
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), *(ROOT / name for name in OUTSIDE_DOCS)]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^#include.*$", re.MULTILINE)


@dataclass
class Sample:
    page: Path
    line: int
    code: str


def samples(language):
    found = []
    for page in PAGES:
        text = page.read_text()
        for block in FENCED.finditer(text):
            if block[1] == language:
                found.append(Sample(page, text.count("\n", 0, block.start(2)) + 1, block[2]))
    assert found, f"the docs have no {language} sample"
    return found


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    made = []
    for heading in re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE):
        made.append(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-"))
    return {*made, *(f"{name}-{n}" for name in made for n in range(1, made.count(name)))}


def new_side(diff):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != "-")


@functools.cache
def help_of(*words):
    command = [BUILD / "bin/regroup", *words, "--help"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout


class Docs(unittest.TestCase):
    def succeeds(self, *command, **options):
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=150, check=False, **options
        )
        self.assertEqual(result.returncode, 0, f"\n{result.stdout}{result.stderr}")

    def compiles(self, language, prelude, *command):
        """All in one unit. A sample is a whole program, or the body of a function."""
        includes, parts = [f'#include "{HERE / prelude}"'], []
        for number, sample in enumerate(samples(language)):
            includes += INCLUDE.findall(sample.code)
            code = f'\n#line {sample.line} "{sample.page}"\n{INCLUDE.sub("", sample.code)}'
            scope = "namespace sample{}" if "int main(" in code else "void sample{}(LOCALS)"
            parts.append(f"{scope.format(number)} {{{code}}}")
        flags = ["-fsyntax-only", "-Werror", f"-I{ROOT}/include", "-"]
        self.succeeds(*command, *flags, input="\n".join(includes + parts))

    def test_cpp(self):
        self.compiles("cpp", "prelude.hpp", os.environ.get("CXX", "c++"), "-xc++", "-std=c++20")

    def test_c(self):
        self.compiles("c", "prelude.h", os.environ.get("CC", "cc"), "-xc", "-std=c99", "-Wall")

    @unittest.skipUnless(importlib.util.find_spec("mypy"), "needs mypy: scripts/setup lint")
    def test_python(self):
        """Regroup's names, arguments and types are checked. Any other name may be anything."""
        diffs = [Sample(each.page, each.line, new_side(each.code)) for each in samples("diff")]
        with tempfile.TemporaryDirectory() as folder:
            files = []
            for sample in samples("python") + diffs:
                step = "regroup.Step" if "job.run(" in sample.code else "regroup.torch.Step"
                code = re.sub(r"(def \w+\(step)\)", rf"\1: {step})", sample.code)
                name = sample.page.stem.replace("-", "_")
                files.append(Path(folder, f"{name}_md_{sample.line}.py"))
                head = "import regroup.torch; from prelude import *" + "\n" * (sample.line - 1)
                files[-1].write_text(head + code)
            self.succeeds(
                *(sys.executable, "-m", "mypy", "--config-file", HERE / "mypy.ini", *files),
                env=os.environ | {"MYPYPATH": f"{ROOT / 'python'}:{HERE}"},
            )

    def test_flags_of_the_command(self):
        for sample in samples("sh"):
            lines = re.sub(r"\\\n| #.*", " ", sample.code)
            for words, rest in re.findall(r"\bregroup((?: [a-z][a-z-]*)+)(.*)", lines):
                for flag in re.findall(r" (--?[a-z][\w-]*)", rest.split(" -- ")[0]):
                    with self.subTest(page=sample.page.name, line=sample.line, flag=flag):
                        self.assertRegex(help_of(*words.split()), rf"(?<![\w-]){flag}(?![\w-])")

    def test_links(self):
        for page in PAGES:
            for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
                with self.subTest(page=page.relative_to(ROOT), link=link):
                    path, _, anchor = link.partition("#")
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_the_readme_lists_every_page(self):
        for page in PAGES[1:]:
            self.assertTrue(f"({page.relative_to(ROOT)})" in README.read_text(), page)

"""Installs the package outside the checkout, and survives a kill there."""

import shutil
import subprocess
import sys

import pytest
from jobs import BUILD, ROOT, WORKERS, launch


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], check=True, timeout=3000)


def install_and_survive(folder, *source):
    home = folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    pip("--python", home / "bin/python", "install", *source)
    worker = shutil.copy(WORKERS / "counting.py", folder)
    fault = "kill@rank=1,step=7,op=all_reduce"
    outcome = launch(
        folder, 2, worker, inject=[fault], strategies="recover", installed=home / "bin"
    )
    assert len(outcome.reports) == 2
    assert outcome.only("total") == sum(range(120))
    assert outcome.only("module").startswith(str(home))

    (package,) = home.glob("lib/*/site-packages/regroup")
    sources = ROOT / "python/regroup"
    for file in [*sources.rglob("*.py"), *sources.glob("*.pyi"), sources / "py.typed"]:
        assert (package / file.relative_to(sources)).exists()
    version = subprocess.check_output([home / "bin/regroup", "--version"], text=True).split()[-1]
    assert (package.parent / f"regroup_ft-{version}.dist-info").is_dir()
    assert b"libtorch" not in next(package.glob("_core.*.so")).read_bytes()


def test_a_wheel_of_this_build(tmp_path):
    settings = [
        "--config-settings=cmake.source-dir=tests/python/prebuilt",
        f"--config-settings=cmake.define.BUILD_TREE={BUILD}",
    ]
    pip("wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, *settings, ROOT)
    install_and_survive(tmp_path, "--no-index", "--no-deps", *tmp_path.glob("*.whl"))


@pytest.mark.from_source
def test_a_git_url(tmp_path):
    install_and_survive(tmp_path, f"git+file://{ROOT}")

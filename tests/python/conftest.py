import atexit
import os
import sys

import pytest
from jobs import BUILD, clean_environment

sys.path.insert(0, str(BUILD / "python"))

for name in set(os.environ) - set(clean_environment()):
    del os.environ[name]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path_factory, monkeypatch):
    """A job that has to save creates its checkpoint folder in the current directory."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def single_rank():
    """After the test, leaves the job of one rank that the test has joined in this process."""
    import torch.distributed as dist

    from regroup.torch import mpu
    from regroup.torch.backend import _session

    yield
    mpu.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
    if _session.has_joined():
        atexit.unregister(_session.current().close)
        _session.current().close()
    _session._current = None


@pytest.fixture
def backend(single_rank):
    import torch.distributed as dist

    dist.init_process_group("regroup")


@pytest.fixture
def training(backend):
    from regroup.torch import Training

    return Training(microbatches=2)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    """Runs the test for each device. Its workers read the choice from TEST_DEVICE."""
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch finds no CUDA device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DEVICE", request.param)
        yield request.param

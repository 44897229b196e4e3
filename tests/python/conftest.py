import os
import sys

import pytest
from jobs import BUILD, clean_environment

sys.path.insert(0, str(BUILD / "python"))

for name in set(os.environ) - set(clean_environment()):
    del os.environ[name]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path_factory, monkeypatch):
    """A job that has to save makes a checkpoint folder in the current one."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def alone():
    """Leaves whatever job of one rank the test has joined."""
    import torch.distributed as dist

    from regroup.torch import mpu
    from regroup.torch.backend import _session

    yield
    mpu.destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()
    if _session.has_joined():
        _session.current().close()
    _session._current = None


@pytest.fixture
def backend(alone):
    import torch.distributed as dist

    dist.init_process_group("regroup")


@pytest.fixture
def training(backend):
    from regroup.torch import Training

    return Training(microbatches=2)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    """Workers that a test launches put their tensors there."""
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch finds no CUDA device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DEVICE", request.param)
        yield request.param

import matplotlib.pyplot as plt
import pytest
import torch
from fastcore.basics import defaults

plt.switch_backend("agg")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--fast-gpu", action="store_true", help="run every test with defaults.fast_gpu = True")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch, pytestconfig):
    """Each test has its own working directory and the same random state."""
    monkeypatch.chdir(tmp_path)
    if pytestconfig.getoption("fast_gpu"):
        monkeypatch.setattr(defaults, "fast_gpu", True, raising=False)
    torch.manual_seed(0)
    yield
    plt.close("all")


@pytest.fixture
def enable_fast_gpu(monkeypatch):
    monkeypatch.setattr(defaults, "fast_gpu", True, raising=False)


@pytest.fixture
def disable_fast_gpu(monkeypatch):
    """For comparisons with a float32 reference, since the fast path trains with TensorFloat-32."""
    monkeypatch.setattr(defaults, "fast_gpu", False, raising=False)

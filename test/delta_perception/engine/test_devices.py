import sys

import pytest
import torch

from delta_perception.cuda import select_device
from delta_perception.errors import InputError


@pytest.fixture
def mock_gpu(monkeypatch):
    def install_mock(capability):
        return_values = {"is_available": True, "current_device": 0, "device_count": 1}
        return_values |= {"get_device_capability": capability, "get_device_name": "Tesla T4"}
        for function_name, return_value in return_values.items():
            monkeypatch.setattr(torch.cuda, function_name, lambda *_, return_value=return_value: return_value)

    return install_mock


def test_unsupported_gpu_is_rejected_without_cpu_fallback(mock_gpu):
    mock_gpu((7, 5))
    with pytest.raises(InputError, match="Tesla T4 is sm_75, and the kernels need sm_80"):
        select_device("auto")


def test_missing_cupy_error_gives_install_command(mock_gpu, monkeypatch):
    mock_gpu((8, 7))
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with pytest.raises(InputError, match="pip install cupy-cuda"):
        select_device("cuda")


@pytest.mark.parametrize(
    ("name", "message"), [("gpu", "Unknown device 'gpu'"), ("cuda:1", "no device cuda:1")]
)
def test_nonexistent_device_is_rejected(name, message, mock_gpu):
    mock_gpu((9, 0))
    with pytest.raises(InputError, match=message):
        select_device(name)

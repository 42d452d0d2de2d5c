"""Device selection, and validation that the CUDA kernels can run on the device."""

import torch

from delta_perception.errors import InputError

MIN_COMPUTE_CAPABILITY = (8, 0)


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve `name`: `auto`, `cpu`, `cuda` or `cuda:N`.

    A GPU that is present but unusable raises InputError; there is no fallback to the CPU.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index_text = str(name).partition(":")
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type != "cuda" or (index_text and not index_text.isdecimal()):
        raise InputError(f"Unknown device {str(name)!r}. Use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        raise InputError(
            f"Device {name} was requested, but torch {torch.__version__} finds no GPU. "
            "Install the NVIDIA driver and a CUDA build of torch, or use the device cpu."
        )
    index = int(index_text) if index_text else torch.cuda.current_device()
    if index >= (device_count := torch.cuda.device_count()):
        raise InputError(f"There is no device {name}. Use one of cuda:0 to cuda:{device_count - 1}.")
    device = torch.device("cuda", index)
    _validate_kernel_support(device)
    return device


def _validate_kernel_support(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < MIN_COMPUTE_CAPABILITY:
        raise InputError(
            f"{torch.cuda.get_device_name(device)} is sm_{major}{minor}, and the kernels need sm_80 "
            "(Ampere) or newer. Use a newer GPU, or the device cpu."
        )
    try:
        from cuda.bindings import driver  # noqa: F401
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError) as error:
        cuda_major = str(torch.version.cuda).partition(".")[0]
        raise InputError(
            f"The GPU kernels cannot be compiled ({str(error).strip()}). Run "
            f"`pip install cupy-cuda{cuda_major}x 'cuda-bindings=={cuda_major}.*'`, or use the device cpu."
        ) from error


def synchronize_stream(device: torch.device) -> None:
    """Block until the current stream of `device` is idle. On a CPU, return immediately."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def get_architecture(device: torch.device) -> str:
    """Return NVRTC's target name for `device`. Hopper's `a` target enables its warpgroup instructions."""
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}{'a' if major == 9 else ''}"

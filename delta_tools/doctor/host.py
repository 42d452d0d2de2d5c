"""Checks the GPU, its driver and the kernel compiler."""

from pathlib import Path

import torch

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.ros.diagnostics import DiagnosticLevel
from delta_tools.doctor.check_results import CheckResult

DRIVER_FILES = ("/proc/driver/nvidia/version", "/etc/nv_tegra_release")


def check_device(name: str) -> CheckResult:
    """Check that the fusion stage starts and runs on the device `name`."""
    try:
        stage = FusionStage(FusionSettings(device=name))
        stage.warm_up()
    except InputError as error:
        return CheckResult(DiagnosticLevel.ERROR, str(error))
    except RuntimeError as error:
        return CheckResult(
            DiagnosticLevel.ERROR,
            f"A test kernel failed on the GPU ({error}). Free its memory, and check that the driver is new "
            f"enough for CUDA {torch.version.cuda}.",
            "nvidia-smi",
        )
    if stage.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(stage.device)
        return CheckResult(
            DiagnosticLevel.OK,
            f"{torch.cuda.get_device_name(stage.device)}, {free_bytes / 2**30:.1f} GiB free, CUDA "
            f"{torch.version.cuda}: CuPy compiles and runs the kernels.",
        )
    if name != "auto":
        return CheckResult(DiagnosticLevel.OK, "The device is the CPU, as requested.")
    if any(Path(file).exists() for file in DRIVER_FILES):
        return CheckResult(
            DiagnosticLevel.ERROR,
            f"An NVIDIA driver is loaded, but torch {torch.__version__} finds no GPU. Install a CUDA build "
            "of torch that this driver supports, and check CUDA_VISIBLE_DEVICES and the container's --gpus.",
            "nvidia-smi",
        )
    return CheckResult(
        DiagnosticLevel.WARN,
        "There is no NVIDIA GPU, so the CPU will compute, far below camera rate. For live use, run the "
        "backbone on a computer with one.",
    )

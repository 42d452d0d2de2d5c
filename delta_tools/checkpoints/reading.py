"""Reads a checkpoint's weights without running any of its pickled code."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from delta_perception.errors import InputError
from delta_perception.models.model_file import read_model_header

# Training metadata, such as the best score, can be numpy values.
NUMPY_GLOBALS = (
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
LEGACY_FORMAT_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
RESAVE_HINT = (
    "In the training environment, with torch 1.6 or later, save only its weights: "
    "torch.save(torch.load(CKPT)['state_dict'], NEW)."
)


class _PicklePlaceholder:
    """Replaces an unneeded object during unpickling."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the model's tensors by key, without the `module.` prefix of multi-GPU training."""
    if not path.is_file():
        raise InputError(f"The checkpoint {path} is not a file. Check its name.")
    if _is_model_file(path):
        raise InputError(f"{path} is a model file already, and needs no import. Use it with --model {path}")
    content = _load_checkpoint(path)
    # The other top-level keys are `meta` and `optimizer`, or `epoch` and `updates` for averaged weights.
    weights = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not any(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{path} holds no weights, neither under `state_dict` nor at the top level.")
    weights_by_key = {re.sub(r"^(module\.)+", "", str(key)): value for key, value in weights.items()}
    # mmcv's averaging hook swaps its weights in before a save, and keeps the others as ema_*.
    return {
        key: value
        for key, value in weights_by_key.items()
        if isinstance(value, Tensor) and not key.startswith("ema_")
    }


def _is_model_file(path: Path) -> bool:
    try:
        read_model_header(path)
    except InputError:
        return False
    return True


def _reject_legacy_format(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LEGACY_FORMAT_MAGIC)) == LEGACY_FORMAT_MAGIC:
            raise InputError(
                f"{path} is in PyTorch's format from before 1.6, which torch no longer reads without running "
                f"its code. {RESAVE_HINT}"
            )


def _check_crcs(path: Path) -> None:
    """Verify the archive's CRCs, which torch.load ignores, unless torch.save left them all at zero."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (corrupt_entry := archive.testzip()):
            raise zipfile.BadZipFile(corrupt_entry)


def _load_checkpoint(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        _reject_legacy_format(path)
        _check_crcs(path)
        with torch.serialization.safe_globals([(_PicklePlaceholder, name) for name in NUMPY_GLOBALS]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, InputError):
        raise
    except Exception as error:  # a corrupt pickle can raise almost any exception
        if global_match := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"{path} holds the Python object {global_match[1]}, and loading that would run code. "
                f"{RESAVE_HINT}"
            ) from error
        raise InputError(
            f"{path} is corrupt or not a PyTorch checkpoint. Download or copy it again."
        ) from error

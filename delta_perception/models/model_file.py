"""The model file: one safetensors file with weights, settings, thresholds and rig. See docs/models.md."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from delta_perception.cache import write_file_atomically
from delta_perception.engine import Thresholds
from delta_perception.errors import InputError
from delta_perception.models.recorded_rig import RecordedRig

FORMAT = "delta_perception"
VERSION = 1
DETR, LIFT_SPLAT = "detr", "lift_splat"
ENCODER_KEY, DECODER_KEY = "image_half", "bev_half"


class ModelHeader(NamedTuple):
    """The part of a model file that identifies its family."""

    architecture: str
    settings: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class ModelFile:
    """The contents of a model file."""

    architecture: str
    settings: Mapping[str, Any]  # architecture-specific JSON values
    weights: Mapping[str, Tensor]  # on the CPU
    thresholds: Mapping[str, Thresholds] = field(default_factory=dict)  # by network key; exact if missing
    rig: RecordedRig | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)  # provenance; no result depends on it

    @cached_property
    def hash(self) -> str:
        """The hash of the architecture, settings and weights. Tuning the thresholds does not change it."""
        digest = hashlib.sha256(json.dumps([self.architecture, self.settings], sort_keys=True).encode())
        for key, value in sorted(self.weights.items()):
            digest.update(json.dumps([key, str(value.dtype), list(value.shape)]).encode())
            digest.update(value.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    def write(self, path: Path, *, overwrite: bool = False) -> None:
        """Write the model to `path` atomically."""
        description = json.dumps(
            {
                "settings": self.settings,
                "thresholds": {
                    network_key: asdict(thresholds) for network_key, thresholds in self.thresholds.items()
                },
                "rig": self.rig and self.rig.to_dict(),
                "notes": self.notes,
            }
        )
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "architecture": self.architecture,
            "description": description,
            "checksum": self._compute_checksum(description),
        }
        content = save({key: value.contiguous() for key, value in self.weights.items()}, metadata)
        check_model_writable(path, overwrite=overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(path, content)

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        with _open_model_file(path) as (file, metadata):
            description = json.loads(metadata["description"])
            model = cls(
                metadata["architecture"],
                dict(description["settings"]),
                {key: file.get_tensor(key) for key in file.keys()},  # noqa: SIM118 (not a mapping)
                {
                    network_key: Thresholds(**fields)
                    for network_key, fields in description["thresholds"].items()
                },
                description["rig"] and RecordedRig.from_dict(description["rig"]),
                description["notes"],
            )
            if model._compute_checksum(metadata["description"]) != metadata["checksum"]:
                raise ValueError("its checksum does not match")
        return model

    def _compute_checksum(self, description: str) -> str:
        return hashlib.sha256((self.hash + description).encode()).hexdigest()


def read_model_header(path: Path) -> ModelHeader:
    """Read the architecture and the settings of the model file `path`, but not its weights."""
    with _open_model_file(path) as (_, metadata):
        return ModelHeader(metadata["architecture"], dict(json.loads(metadata["description"])["settings"]))


def check_model_writable(path: Path, *, overwrite: bool) -> None:
    """Raise InputError unless a model can be written to `path`. Call it before a long computation too.

    `overwrite` applies only to model files, so that a mistyped path cannot destroy a recording.
    """
    if path.is_file():
        try:
            with _open_model_file(path):
                pass
        except InputError as error:
            raise InputError(
                f"{path} exists and is not a model file, so it is never replaced. Choose another name."
            ) from error
    check_path_writable(path, overwrite=overwrite)


def check_path_writable(path: Path, *, overwrite: bool) -> None:
    """Raise InputError unless a file can be written at `path`. An existing file requires `overwrite`."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give a file name, such as {path / 'model.safetensors'}.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite to replace it.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(
            f"Cannot write to {path}: {directory} is not a writable directory. Choose another path."
        )


@contextmanager
def _open_model_file(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    if not os.access(path, os.R_OK):
        raise InputError(f"The model file {path} cannot be opened. Check its name and permissions.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(
                    f"{path} holds weights, but is not a model file of delta_perception. For a model from "
                    "the hub, give its directory; for a checkpoint, run `delta-perception import-checkpoint`."
                )
            if int(metadata["version"]) > VERSION:
                raise InputError(
                    f"{path} was written by a newer delta_perception (version {metadata['version']} of the "
                    f"format, architecture {metadata.get('architecture')!r}). Update delta_perception."
                )
            yield file, metadata
    except InputError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is corrupt or not a model file ({error}). Copy or create it again. A PyTorch checkpoint "
            "needs `delta-perception import-checkpoint` first."
        ) from error

"""Finds a model's files, on disk or on the Hugging Face hub."""

import re
from pathlib import Path

from delta_perception.errors import InputError

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
MAX_TIMEOUT_S = 86_400


def find_model_file(model: str) -> Path | None:
    """Return the path of the model file `model`, or None if it is a directory or a name on the hub."""
    path = Path(model).expanduser()
    if path.suffix == ".safetensors" and not path.exists():
        raise InputError(f"The model file {path} does not exist. Check its name.")
    return path if path.is_file() else None


def fetch_model(model: str) -> None:
    """Download `model` unless it is available locally. This does not import torch, which is slow."""
    if not find_model_file(model):
        resolve_model_files(model)


def resolve_model_files(model: str) -> tuple[Path, Path]:
    """Return the paths of the configuration and the weights. A cached download needs no network request."""
    directory = Path(model).expanduser()
    if directory.is_dir():
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not (directory / name).is_file():
                raise InputError(
                    f"The model directory {directory} has no {name}. It needs both of the model's files."
                )
        return directory / CONFIG_FILE, directory / WEIGHTS_FILE
    if directory.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise InputError(
            f"The model {model!r} is neither a directory, a file nor a name on the Hugging Face hub. Give a "
            f"model file, a directory that holds {CONFIG_FILE} and {WEIGHTS_FILE}, or a name such as "
            "facebook/detr-resnet-50."
        )
    return fetch_hub_file(model, CONFIG_FILE), fetch_hub_file(model, WEIGHTS_FILE)


def fetch_hub_file(model: str, name: str, role: str = "model") -> Path:
    """Return the cached or downloaded file `name` of `model`. `role` names `model` in error messages."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    # A timeout of years, set to mean "no limit", overflows in the hub's HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    try:
        cached_path = try_to_load_from_cache(model, name)
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(model, name))
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between its versions
        cause = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise InputError(
            f"The {role} {model} is not a directory, and its {name} could not be downloaded ({cause}). "
            f"Check the name and the network, or copy {CONFIG_FILE} and {WEIGHTS_FILE} from the Hugging Face "
            f"hub into a directory and give that as the {role}."
        ) from error

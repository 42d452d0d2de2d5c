"""Parses unmodified camera_info YAML files and Kalibr camera chains."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from delta_perception.cameras.camera import to_pose
from delta_perception.cameras.camera_info import invert_rectification
from delta_perception.cameras.intrinsics import Intrinsics
from delta_perception.cameras.rig import MAX_CAMERAS, StereoRectification
from delta_perception.cameras.yaml_tree import (
    YamlEntries,
    YamlLineError,
    parse_mapping,
    parse_number,
    parse_numbers,
    parse_rigid_pose,
    parse_string,
    read_yaml,
)
from delta_perception.errors import InputError

INFO_REQUIRED_KEYS = ["image_width", "image_height", "camera_matrix", "distortion_coefficients"]
INFO_KEYS = [*INFO_REQUIRED_KEYS, "distortion_model", "rectification_matrix", "projection_matrix"]
CHAIN_KEYS = [f"cam{index}" for index in range(MAX_CAMERAS)]
KALIBR_REQUIRED_KEYS = ["camera_model", "intrinsics", "distortion_model", "distortion_coeffs", "resolution"]
KALIBR_KEYS = [*KALIBR_REQUIRED_KEYS, "rostopic", "T_cn_cnm1"]
KALIBR_MODELS = {"radtan": "plumb_bob", "none": "plumb_bob", "equi": "equidistant"}


@dataclass(frozen=True, eq=False)
class StoredCalibration:
    """One camera's calibration, as read from a camera_info file or a Kalibr chain."""

    intrinsics: Intrinsics
    rectification: StereoRectification | None = None
    image_topic: str = ""
    chain: tuple[Path, str] | None = None  # the file, and the first camera that this one is linked to
    camera_from_first: np.ndarray = field(default_factory=lambda: np.eye(4))


def read_calibration(path: Path, chain_key: str, camera_name: str) -> StoredCalibration:
    """Read a calibration file.

    From a Kalibr chain, select `chain_key`; if that is empty, `camera_name`, or the chain's only camera.
    """
    return read_yaml(path, "calibration file", partial(_parse_calibration, path, chain_key, camera_name))


def _parse_calibration(path: Path, chain_key: str, camera_name: str, root: yaml.Node) -> StoredCalibration:
    chain = parse_mapping(root, CHAIN_KEYS, "a calibration file", ignore_unknown=True)
    if chain:
        chain_key = chain_key or (camera_name if len(chain) > 1 else next(iter(chain)))
        if chain_key not in chain:
            raise YamlLineError(root, f"it holds {', '.join(chain)}. Set calibration_camera to one of them.")
    try:
        return _parse_chain(path, chain, chain_key) if chain else _parse_camera_info(root)
    except InputError as error:
        raise YamlLineError(chain[chain_key] if chain else root, str(error)) from None


def _parse_required_mapping(
    node: yaml.Node, known_keys: list[str], required_keys: list[str], description: str
) -> YamlEntries:
    entries = parse_mapping(node, known_keys, description, ignore_unknown=True)
    if missing_keys := [key for key in required_keys if key not in entries]:
        raise YamlLineError(
            node,
            f"{description} needs {' and '.join(missing_keys)}. "
            "Give a camera_info YAML file or a Kalibr chain.",
        )
    return entries


def _parse_camera_info(root: yaml.Node) -> StoredCalibration:
    entries = _parse_required_mapping(root, INFO_KEYS, INFO_REQUIRED_KEYS, "a camera_info file")

    def parse_matrix(key: str, *allowed_counts: int) -> np.ndarray:
        return np.array(
            parse_numbers(
                {key: _parse_required_mapping(entries[key], ["data"], ["data"], key)["data"]},
                key,
                allowed_counts,
            )
        )

    width, height = (int(parse_number(entries[key], key)) for key in ("image_width", "image_height"))
    distortion = parse_matrix("distortion_coefficients", 0, 4, 5, 8, 12, 14)
    intrinsics = Intrinsics.from_matrix(
        width, height, parse_matrix("camera_matrix", 9), parse_string(entries, "distortion_model"), distortion
    )
    projection = (
        parse_matrix("projection_matrix", 12).reshape(3, 4)[:, :3] if "projection_matrix" in entries else None
    )
    rotation = parse_matrix("rectification_matrix", 9) if "rectification_matrix" in entries else np.eye(3)
    rectified_matrix = projection if projection is not None and projection[0, 0] else intrinsics.matrix
    return StoredCalibration(
        intrinsics,
        StereoRectification(
            Intrinsics.from_matrix(width, height, rectified_matrix, "", ()),
            to_pose(invert_rectification(rotation)),
        ),
    )


def _parse_chain(path: Path, chain: YamlEntries, chain_key: str) -> StoredCalibration:
    entries = _parse_required_mapping(chain[chain_key], KALIBR_KEYS, KALIBR_REQUIRED_KEYS, chain_key)
    if (projection := parse_string(entries, "camera_model")) != "pinhole":
        raise YamlLineError(
            entries["camera_model"],
            f"the camera model {projection!r} is not supported. Use pinhole-radtan or pinhole-equi.",
        )
    width, height = map(int, parse_numbers(entries, "resolution", (2,)))
    fx, fy, cx, cy = parse_numbers(entries, "intrinsics", (4,))
    model, distortion = (
        parse_string(entries, "distortion_model"),
        parse_numbers(entries, "distortion_coeffs", (0, 1, 4, 5)),
    )
    intrinsics = Intrinsics(width, height, fx, fy, cx, cy, KALIBR_MODELS.get(model, model), tuple(distortion))

    # `T_cn_cnm1` transforms from the previous camera's frame to this camera's.
    first_index, camera_from_first = CHAIN_KEYS.index(chain_key), np.eye(4)
    while first_index and CHAIN_KEYS[first_index - 1] in chain:
        link = parse_mapping(
            chain[CHAIN_KEYS[first_index]], KALIBR_KEYS, CHAIN_KEYS[first_index], ignore_unknown=True
        )
        if "T_cn_cnm1" not in link:
            break
        camera_from_first, first_index = (
            camera_from_first @ parse_rigid_pose(link, "T_cn_cnm1", CHAIN_KEYS[first_index]),
            first_index - 1,
        )
    return StoredCalibration(
        intrinsics,
        None,
        parse_string(entries, "rostopic"),
        (path.resolve(), CHAIN_KEYS[first_index]),
        camera_from_first,
    )

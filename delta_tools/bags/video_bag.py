"""Writes a standard bag from video sources and a rig."""

import heapq
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from delta_perception.cameras import Camera, Intrinsics, Rig
from delta_perception.cameras.decoding import decompress_image
from delta_perception.cameras.intrinsics import has_same_aspect_ratio
from delta_perception.errors import InputError
from delta_perception.geometry.transforms import to_quaternion
from delta_perception.interfaces import Fields, build_bag_message, build_header_fields
from delta_perception.sync.sensor_input import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, TF_MESSAGE
from delta_tools.bags.video_sources import FORMAT_BY_SUFFIX, VideoFrame
from delta_tools.bags.writer import BagWriter, list_bag_files
from delta_tools.output_directory import stage_output_directory
from delta_tools.pipelining import map_items_in_threads

ImageFormat = Literal["jpeg", "png", "raw"]

START_NS = 1_700_000_000 * 10**9  # not zero, which ROS reads as "no stamp"
FRAME_NUMBER_TOPIC = "/frame_number"
JPEG_QUALITY = 95
RECORDING_SUFFIXES = (".mcap", ".db3", ".zstd")
MM_PER_M = 1000
DEPTH_PNG_HEADER = np.zeros(12, np.uint8)  # compressedDepth's header, unused for 16UC1


class _BagEntry(NamedTuple):
    camera: Camera
    frame: VideoFrame
    is_depth: bool


def make_bag(
    directory: Path,
    rig: Rig,
    sources: Mapping[str, Iterable[VideoFrame]],
    *,
    depth: Mapping[str, Iterable[VideoFrame]] | None = None,
    depth_units_per_m: float = MM_PER_M,
    image_format: ImageFormat = "jpeg",
    overwrite: bool = False,
) -> int:
    """Write each camera's images and camera_info, `/tf_static` and `/frame_number`. Return the image count.

    A frame is stamped `START_NS + time_ns`. Files that are already in `image_format` are copied unchanged.
    """
    cameras = {camera.name: camera for camera in rig.calibrated()}
    if set(sources) != set(cameras):
        raise InputError(
            f"The rig has the cameras {', '.join(cameras)}, but there are sources for {', '.join(sources)}. "
            "Give one video or image directory for each camera."
        )
    output_files = list_bag_files(directory.resolve().name)
    _check_no_other_recording(directory, output_files)
    streams = [_generate_entries(camera, sources[name], is_depth=False) for name, camera in cameras.items()]
    streams += [
        _generate_entries(cameras[name], frames, is_depth=True) for name, frames in (depth or {}).items()
    ]

    def encode_entry(entry: _BagEntry) -> tuple[_BagEntry, dict[str, Any]]:
        if entry.is_depth:
            return entry, _build_depth_messages(entry, depth_units_per_m, raw=image_format == "raw")
        return entry, _build_colour_messages(entry, image_format)

    thread_count = min(8, os.cpu_count() or 1)
    entries = heapq.merge(*streams, key=lambda entry: entry.frame.time_ns)
    with (
        stage_output_directory(directory, output_files, overwrite=overwrite) as staging_directory,
        closing(
            map_items_in_threads(
                encode_entry, entries, thread_count=thread_count, queue_size=2 * thread_count
            )
        ) as encoded,
    ):
        image_count, reference_camera = 0, rig.names[0]
        with BagWriter(staging_directory / directory.resolve().name) as writer:
            for image_count, ((camera, frame, is_depth), messages) in enumerate(encoded, 1):
                stamp_ns = START_NS + frame.time_ns
                if image_count == 1:
                    writer.write(
                        "/tf_static",
                        stamp_ns,
                        _build_extrinsics_message(cameras.values(), stamp_ns),
                        latched=True,
                    )
                if camera.name == reference_camera and not is_depth:
                    writer.write(
                        FRAME_NUMBER_TOPIC,
                        stamp_ns,
                        build_bag_message("std_msgs/msg/Int64", {"data": frame.frame_number}),
                    )
                for topic, message in messages.items():
                    writer.write(f"/{camera.name}/{topic}", stamp_ns, message)
        for file in list(staging_directory.glob("*/*")):  # rosbags must create the bag's directory itself
            file.rename(staging_directory / file.name)
    return image_count


def _check_no_other_recording(directory: Path, output_files: list[str]) -> None:
    """Raise InputError if `directory` contains another recording, which would lose its metadata.yaml."""
    for file in sorted(directory.glob("*")):
        if file.suffix in RECORDING_SUFFIXES and file.name not in output_files:
            raise InputError(
                f"{directory} contains the recording {file.name}, which a new bag there would not replace. "
                "Choose another directory, or remove that bag first."
            )


def _generate_entries(camera: Camera, frames: Iterable[VideoFrame], *, is_depth: bool) -> Iterator[_BagEntry]:
    frame = None
    for frame in frames:
        yield _BagEntry(camera, frame, is_depth)
    if frame is None:
        raise InputError(f"The source of camera {camera.name} has no frames. Check its video or directory.")


def _build_header(entry: _BagEntry) -> Fields:
    return {"header": build_header_fields(START_NS + entry.frame.time_ns, _get_optical_frame(entry.camera))}


def _build_colour_messages(entry: _BagEntry, image_format: ImageFormat) -> dict[str, Any]:
    header, frame = _build_header(entry), entry.frame
    messages = {
        "camera_info": build_bag_message(
            CAMERA_INFO, header | _build_camera_info_fields(entry.camera.intrinsics)
        )
    }
    if image_format == "raw":
        return messages | {
            "image_raw": _build_raw_image(header, _validate_aspect_ratio(entry, frame.load_pixels()), "bgr8")
        }
    if isinstance(frame.source, Path) and FORMAT_BY_SUFFIX.get(frame.source.suffix.lower()) == image_format:
        data = np.fromfile(frame.source, np.uint8)
        try:
            pixels = decompress_image(image_format, data)
        except InputError as error:
            raise InputError(
                f"{frame.name} is not a complete JPEG or PNG image. Replace or remove it."
            ) from error
        _validate_aspect_ratio(entry, pixels)
    else:
        options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY] if image_format == "jpeg" else []
        data = cv2.imencode(f".{image_format}", _validate_aspect_ratio(entry, frame.load_pixels()), options)[
            1
        ]
    image = build_bag_message(COMPRESSED_IMAGE, header | {"format": image_format, "data": data})
    return messages | {"image_raw/compressed": image}


def _build_depth_messages(entry: _BagEntry, units_per_m: float, *, raw: bool) -> dict[str, Any]:
    header, values = _build_header(entry), entry.frame.load_pixels(cv2.IMREAD_UNCHANGED)
    if values.ndim != 2 or values.dtype != np.uint16:
        raise InputError(
            f"Frame {entry.frame.frame_number} of camera {entry.camera.name}'s depth is not a 16-bit image "
            f"with one channel: it is {values.dtype} with shape {values.shape}. Give the measured depth as "
            "PNG files, not a video or a colour map."
        )
    scaled = (_validate_aspect_ratio(entry, values) * (MM_PER_M / units_per_m)).round()
    millimetres = np.where(scaled <= np.iinfo(np.uint16).max, scaled, 0).astype("<u2")
    messages = {
        "depth/camera_info": build_bag_message(
            CAMERA_INFO, header | _build_camera_info_fields(entry.camera.intrinsics)
        )
    }
    if raw:
        return messages | {"depth/image_raw": _build_raw_image(header, millimetres, "16UC1")}
    data = np.append(DEPTH_PNG_HEADER, cv2.imencode(".png", millimetres)[1])
    image = build_bag_message(
        COMPRESSED_IMAGE, header | {"format": "16UC1; compressedDepth png", "data": data}
    )
    return messages | {"depth/image_raw/compressedDepth": image}


def _validate_aspect_ratio(entry: _BagEntry, pixels: np.ndarray) -> np.ndarray:
    """Return `pixels`. Raise InputError unless the camera's intrinsics can be scaled to their size."""
    (height, width), intrinsics = pixels.shape[:2], entry.camera.intrinsics
    if not has_same_aspect_ratio((width, height), (intrinsics.width, intrinsics.height)):
        raise InputError(
            f"{entry.frame.name} is {width}x{height}, but the rig's camera {entry.camera.name} is "
            f"{intrinsics.width}x{intrinsics.height}, which is another aspect ratio. Give that camera's "
            "images, or its calibration at this size."
        )
    return pixels


def _build_raw_image(header: Fields, pixels: np.ndarray, encoding: str) -> Any:
    height, width = pixels.shape[:2]
    layout = {"height": height, "width": width, "encoding": encoding, "step": pixels[0].nbytes}
    return build_bag_message(IMAGE, header | layout | {"data": pixels.ravel().view(np.uint8)})


def _build_camera_info_fields(intrinsics: Intrinsics) -> Fields:
    return {
        "height": intrinsics.height,
        "width": intrinsics.width,
        "distortion_model": intrinsics.model,
        "d": intrinsics.distortion,
        "k": intrinsics.matrix,
        "r": np.eye(3),
        "p": np.column_stack([intrinsics.matrix, np.zeros(3)]),
    }


def _build_extrinsics_message(cameras: Iterable[Camera], stamp_ns: int) -> Any:
    transforms = []
    for camera in cameras:
        pose = np.array(camera.ground_from_camera)
        transform = {
            "translation": dict(zip("xyz", pose[:3, 3], strict=True)),
            "rotation": dict(zip("xyzw", to_quaternion(pose), strict=True)),
        }
        header = build_header_fields(stamp_ns, camera.ground_frame)
        transforms.append(
            {"header": header, "child_frame_id": _get_optical_frame(camera), "transform": transform}
        )
    return build_bag_message(TF_MESSAGE, {"transforms": transforms})


def _get_optical_frame(camera: Camera) -> str:
    return f"{camera.name}_optical_frame"

"""One recorded frame set, as each type of camera would have published it."""

from dataclasses import replace
from itertools import cycle

import cv2
import numpy as np

from bev_fusion.fusion_stage import FusionStage
from bev_fusion.settings import FusionSettings
from delta_perception.backbone_stage import BackboneStage
from delta_perception.cameras import Intrinsics, Rig, RigCamera, load_rig
from delta_perception.sync.sensor_input import TF_STATIC_STREAM, StreamKey, StreamKind
from delta_perception.sync.synchronizer import FrameSetSynchronizer
from test.support.encoded_images import make_compressed_messages, make_raw_messages
from test.support.messages import make_camera_info, make_image_message, make_tf_message

TOLERANCE_M = 0.15
GEOMETRIES = ("binned", "rectified", "upside down", "sideways", "fisheye")


def read_scene(directory, frame_number):
    """Return (camera, RGB image) for each camera of the recording in `directory`."""
    scene = []
    for camera in load_rig(directory / "calibration.json").calibrated():
        if (directory / camera.name).is_dir():
            pixels = cv2.imread(str(directory / camera.name / f"{frame_number:06}.jpg"))
        else:
            video = cv2.VideoCapture(str(directory / f"{camera.name}.mp4"))
            video.set(cv2.CAP_PROP_POS_FRAMES, frame_number)
            pixels = video.read()[1]
        scene.append((camera.match_image_size(*pixels.shape[1::-1]), cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)))
    return scene


def make_camera_messages(camera, rgb, variant):
    """Return the image message, camera_info and pose for `variant`, with geometry computed by OpenCV."""
    intrinsics, pose = camera.intrinsics, np.array(camera.ground_from_camera)
    info, size, distortion = (
        make_camera_info(intrinsics),
        (intrinsics.width, intrinsics.height),
        np.array(intrinsics.distortion),
    )
    if variant == "binned":
        rgb, info = (
            cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
            make_camera_info(intrinsics, 2),
        )
    elif variant == "rectified":
        rotation = cv2.Rodrigues(np.array([0.004, -0.01, 0.006]))[0]
        matrix = cv2.getOptimalNewCameraMatrix(intrinsics.matrix, distortion, size, 0)[0]
        remap_tables = cv2.initUndistortRectifyMap(
            intrinsics.matrix, distortion, rotation, matrix, size, cv2.CV_32FC1
        )
        rgb = cv2.remap(rgb, *remap_tables, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        info = replace(info, r=rotation.ravel(), p=np.column_stack([matrix, np.zeros(3)]).ravel())
    elif variant in ("upside down", "sideways"):
        for _ in range(1 + (variant == "upside down")):
            k1, k2, p1, p2, k3 = intrinsics.distortion
            centre, rotated_distortion = (
                (intrinsics.cy, intrinsics.width - 1 - intrinsics.cx),
                (k1, k2, -p2, p1, k3),
            )
            intrinsics = Intrinsics(
                intrinsics.height,
                intrinsics.width,
                intrinsics.fy,
                intrinsics.fx,
                *centre,
                distortion=rotated_distortion,
            )
            rgb, pose = np.rot90(rgb), pose[:, [1, 0, 2, 3]] * (1, -1, 1, 1)
        info = make_camera_info(intrinsics)
    elif variant == "fisheye":
        fisheye = replace(
            intrinsics,
            fx=intrinsics.fx * 1.1,
            fy=intrinsics.fy * 1.1,
            model="equidistant",
            distortion=(-0.02, 0.01),
        )
        pixels = np.stack(np.meshgrid(*map(np.arange, size)), -1).reshape(-1, 1, 2).astype(np.float32)
        normalized = cv2.fisheye.undistortPoints(pixels, fisheye.matrix, np.array(fisheye.distortion))
        source = cv2.projectPoints(
            cv2.convertPointsToHomogeneous(normalized),
            np.zeros(3),
            np.zeros(3),
            intrinsics.matrix,
            distortion,
        )[0]
        rgb, info = (
            cv2.remap(rgb, source.reshape(*size[::-1], 2), None, cv2.INTER_CUBIC),
            make_camera_info(fisheye),
        )
    else:
        is_compressed = any(codec in variant.lower() for codec in ("jp", "png"))
        return (
            (make_compressed_messages(rgb) if is_compressed else make_raw_messages(rgb, padding=7))[variant],
            info,
            pose,
        )
    return make_image_message(rgb, "rgb8"), info, pose


class RecordedScene:
    def __init__(self, directory, frame_number, settings):
        self._views, self._settings = read_scene(directory, frame_number), settings
        self._backbone = BackboneStage(settings, [camera.name for camera, _ in self._views])
        self._area = load_rig(directory / "calibration.json").area or (-2, 2, -2, 2)

    def detect_people(self, *variants):
        """Return person positions `[person, (x, y)]`. `variants` are assigned to the cameras cyclically."""
        views = list(zip(self._views, cycle(variants)))
        rig_cameras = (
            RigCamera(
                camera.name,
                "image_rect" if variant == "rectified" else "image_raw",
                optical_frame=camera.name,
            )
            for (camera, _), variant in views
        )
        synchronizer = FrameSetSynchronizer(Rig(tuple(rig_cameras)), self._settings, self._backbone.upload)
        for (camera, rgb), variant in views:
            message, info, pose = make_camera_messages(camera, rgb, variant)
            synchronizer.add_message(StreamKey(camera.name, StreamKind.CAMERA_INFO), info, 0)
            synchronizer.add_message(TF_STATIC_STREAM, make_tf_message(("world", camera.name, pose)), 0)
            message_sets = synchronizer.add_message(StreamKey(camera.name, StreamKind.COLOUR), message, 0)
        frame_set, errors = synchronizer.decode_messages(message_sets[0])
        assert not errors
        self._backbone.reset()
        fusion = FusionStage(FusionSettings(device=self._settings.device, area=self._area))
        detections = fusion.process(self._backbone.process(frame_set)).detections
        return np.array(
            [(detection.x, detection.y) for detection in detections if detection.label == "person"]
        ).reshape(-1, 2)


def compute_hausdorff_distance(points, other_points):
    distances = np.linalg.norm(points[:, None] - other_points, axis=-1)
    return float(max(distances.min(0).max(), distances.min(1).max())) if distances.size else np.inf

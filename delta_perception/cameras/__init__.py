"""Camera calibration, image decoding and rig files. Importing this package does not import torch."""

from delta_perception.cameras.camera import Camera, RectifiedCamera
from delta_perception.cameras.decoding import CorruptImageError, decode_image
from delta_perception.cameras.depth_decoding import decode_depth
from delta_perception.cameras.frames import DepthImage, Frame, FrameSet
from delta_perception.cameras.intrinsics import Intrinsics
from delta_perception.cameras.rig import Rig, RigCamera
from delta_perception.cameras.rig_file import load_rig

__all__ = [
    "Camera",
    "CorruptImageError",
    "DepthImage",
    "Frame",
    "FrameSet",
    "Intrinsics",
    "RectifiedCamera",
    "Rig",
    "RigCamera",
    "decode_depth",
    "decode_image",
    "load_rig",
]

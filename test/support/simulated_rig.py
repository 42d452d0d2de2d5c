"""A simulated rig: boxes and cylinders that move on a textured floor, with noise, exact depth and labels."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product

import cv2
import numpy as np

from bev_fusion.result import Detection
from delta_perception.cameras import Camera, DepthImage, Frame, FrameSet, Intrinsics, Rig, RigCamera
from delta_perception.cameras.camera import to_pose
from delta_perception.cameras.rectification import rectify_camera
from delta_tools.bags.video_bag import START_NS, make_bag
from delta_tools.bags.video_sources import VideoFrame

AREA = (-3.0, 3.0, -2.6, 2.6)
CAMERA_POSITIONS = {"east": (4.6, 1.6, 3.2), "south": (-1.8, -4.4, 3.0)}
PERIOD_NS = 100_000_000
LIFETIME_FRAMES = 12  # after which an object is replaced by a new one
NOISE_SIGMA = 2.0
LIGHT_DIRECTION = np.array([0.35, 0.5, 0.79])
TEXTURE_M, TEXTURE_PIXELS = 16, 512


def make_look_at_camera(name, position, target, size, field_of_view_deg=62):
    forward = np.subtract(target, position) / math.dist(target, position)
    right = np.cross(forward, (0, 0, 1)) if abs(forward[2]) < 1 else np.array([1.0, 0, 0])
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(forward, right), forward, position])
    height, width = size
    focal_length = width / 2 / math.tan(math.radians(field_of_view_deg / 2))
    return Camera(
        name,
        Intrinsics(width, height, focal_length, focal_length, (width - 1) / 2, (height - 1) / 2),
        to_pose(pose),
    )


@dataclass(frozen=True)
class SimulatedRig:
    """`layout_seed` seeds the objects' shapes, colours and paths, and `floor_seed` the floor texture."""

    layout_seed: int = 0
    image_size: tuple[int, int] = (288, 384)
    object_count: int = 6
    floor_seed: int = 0

    @property
    def cameras(self):
        return [
            make_look_at_camera(name, position, (0.1 * position[0], 0.1 * position[1], 0), self.image_size)
            for name, position in CAMERA_POSITIONS.items()
        ]

    def get_labels(self, frame):
        return [box for box, _ in self._generate_objects(frame)]

    def compute_footprints(self, frame, grid):
        """Return bool `[row, column]`: the cells of `grid` whose centres lie under an object."""
        centres = grid.compute_cell_centres(np.arange(grid.rows * grid.columns))
        is_occupied = np.zeros(len(centres), bool)
        for box in self.get_labels(frame):
            local_points = (
                (centres - (box.x, box.y))
                @ _build_yaw_rotation(box.yaw)[:2, :2]
                / (box.length / 2, box.width / 2)
            )
            is_occupied |= np.linalg.norm(local_points, np.inf if box.label == "box" else 2, axis=1) <= 1
        return is_occupied.reshape(grid.shape)

    def render_frame_set(self, frame, *, with_depth=False):
        stamp_ns, frames = START_NS + frame * PERIOD_NS, {}
        for index, camera in enumerate(self.cameras):
            colour, depth = _render_view(self, index, frame)
            frames[camera.name] = Frame(
                camera, stamp_ns, colour, depth=DepthImage(depth) if with_depth else None
            )
        return FrameSet(stamp_ns, frames)

    def write_bag(self, directory, count, *, with_depth=True):
        def generate_frames(index, is_depth):
            for frame in range(count):
                colour, depth = _render_view(self, index, frame)
                yield VideoFrame(
                    frame * PERIOD_NS, depth if is_depth else cv2.cvtColor(colour, cv2.COLOR_RGB2BGR), frame
                )

        cameras = self.cameras
        rig = Rig(
            tuple(
                RigCamera(
                    camera.name, intrinsics=camera.intrinsics, ground_from_camera=camera.ground_from_camera
                )
                for camera in cameras
            )
        )
        colour, depth = (
            {camera.name: generate_frames(index, is_depth) for index, camera in enumerate(cameras)}
            for is_depth in (False, True)
        )
        make_bag(directory, rig, colour, depth=depth if with_depth else None, image_format="raw")
        return directory

    def _generate_objects(self, frame):
        """Yield each object's box and colour in `frame`."""
        for slot in range(self.object_count):
            generation, age = divmod(frame + slot * LIFETIME_FRAMES // self.object_count, LIFETIME_FRAMES)
            random = np.random.default_rng([self.layout_seed, slot, generation])
            start, velocity = random.uniform(AREA[::2], AREA[1::2]) * 0.85, random.uniform(-0.07, 0.07, 2)
            x, y = start + velocity * (age - LIFETIME_FRAMES / 2)
            length, width, height, yaw = random.uniform((0.5, 0.4, 0.25, -1.5), (1.2, 0.9, 1.3, 1.5))
            label = random.choice(["box", "cylinder"])
            length = width if label == "cylinder" else length
            yield (
                Detection(str(label), x, y, height / 2, length, width, height, yaw, 1.0),
                random.uniform(20, 250, 3),
            )


def degrade_images(frame_set, brightness, noise, level=8, blur=0):
    """Scale brightness and add spatially correlated sensor noise, in place. `blur` is a sigma in pixels."""
    random = np.random.default_rng(frame_set.stamp_ns)
    for name, frame in frame_set.frames.items():
        noise_field = cv2.GaussianBlur(random.normal(size=frame.pixels.shape), (0, 0), 1)
        pixels = cv2.GaussianBlur(frame.pixels, (0, 0), blur) if blur else frame.pixels
        pixels = pixels * brightness + level + noise * noise_field / noise_field.std()
        frame_set.frames[name] = replace(frame, pixels=pixels.clip(0, 255).astype(np.uint8))
    return frame_set


@cache
def _render_background(camera, floor_seed):
    """Return the pinhole camera, its rays, and the colour and depth images of the empty floor."""
    pinhole = rectify_camera(camera, camera.intrinsics.height, camera.intrinsics.width)
    rays = pinhole.compute_rays(np.mgrid[: pinhole.width, : pinhole.height].T)
    depth = pinhole.mount_height_m / np.maximum(-rays[..., 2], 1e-3)
    random, texture_size = np.random.default_rng(floor_seed), (TEXTURE_PIXELS, TEXTURE_PIXELS)
    texture = random.uniform(100, 150, 3) + sum(
        cv2.resize(
            random.normal(0, sigma, (resolution, resolution)), texture_size, interpolation=interpolation
        )[..., None]
        for resolution, sigma, interpolation in (
            (20, 12, cv2.INTER_NEAREST),
            (12, 8, cv2.INTER_CUBIC),
            (256, 9, cv2.INTER_LINEAR),
        )
    )
    texture_coordinates = (pinhole.position[:2] + rays[..., :2] * depth[..., None]) * (
        TEXTURE_PIXELS / TEXTURE_M
    )
    colour = cv2.remap(
        texture, texture_coordinates.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP
    )
    return pinhole, rays, colour.astype(np.float32), depth


@lru_cache(maxsize=16)
def _render_view(rig, index, frame):
    """Return the uint8 RGB image and the uint16 depth image in millimetres."""
    camera, rays, colour, depth = _render_background(rig.cameras[index], rig.floor_seed)
    colour, depth = colour.copy(), depth.copy()
    for box, albedo in rig._generate_objects(frame):
        rotation, half_size = _build_yaw_rotation(box.yaw), np.array([box.length, box.width, box.height]) / 2
        corners = camera.project_points(
            np.array(list(product((-1, 1), repeat=3))) * half_size @ rotation.T + (box.x, box.y, box.z)
        )
        (left, top), (right, bottom) = (
            corners.min(0).clip(0).astype(int),
            (corners.max(0) + 2).clip(0).astype(int),
        )
        window = slice(top, bottom), slice(left, right)
        origin = (camera.position - (box.x, box.y, box.z)) @ rotation / half_size
        hit_depth, normal = _intersect_rays(
            origin, rays[window] @ rotation / half_size, box.label == "cylinder"
        )
        is_nearer = hit_depth < depth[window]
        depth[window][is_nearer] = hit_depth[is_nearer]
        colour[window][is_nearer] = (
            albedo * (0.68 + 0.35 * normal[is_nearer] @ rotation.T @ LIGHT_DIRECTION)[:, None]
        )
    noise = np.random.default_rng([rig.layout_seed, index, frame]).standard_normal(colour.shape, np.float32)
    millimetres = np.where(depth < 60, depth * 1000, 0).round().astype(np.uint16)
    return (colour + NOISE_SIGMA * noise).clip(0, 255).round().astype(np.uint8), millimetres


def _intersect_rays(origin, rays, is_cylinder):
    """Return where `rays` enter the cube or cylinder that spans [-1, 1] (inf if never), and its normal."""
    with np.errstate(divide="ignore", invalid="ignore"):
        entry_depths, exit_depths = (-np.sign(rays) - origin) / rays, (np.sign(rays) - origin) / rays
        if is_cylinder:
            squared_norm, midpoint = (rays[..., :2] ** 2).sum(-1), -rays[..., :2] @ origin[:2]
            half_chord = np.sqrt(midpoint**2 - squared_norm * (origin[:2] @ origin[:2] - 1))
            entry_depths[..., :2], exit_depths[..., :2] = (
                ((midpoint + sign * half_chord) / squared_norm)[..., None] for sign in (-1, 1)
            )
        hit_depth, face = entry_depths.max(-1), np.eye(3)[entry_depths.argmax(-1)]
        points = origin + rays * hit_depth[..., None]
        normal = points * (np.where(face[..., 2:], face, (1, 1, 0)) if is_cylinder else face)
        return np.where(hit_depth <= exit_depths.min(-1), hit_depth, np.inf), normal


def _build_yaw_rotation(yaw):
    return np.array([[math.cos(yaw), -math.sin(yaw), 0], [math.sin(yaw), math.cos(yaw), 0], [0, 0, 1]])

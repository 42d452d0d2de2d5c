import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from bev_fusion.decoders.lift_splat import suppression
from bev_fusion.decoders.lift_splat.suppression import NonMaxSuppressor
from delta_perception.cameras import Frame, Intrinsics
from delta_perception.cuda import compile_kernel
from delta_perception.models.lift_splat.bicubic import FILTER_AXIS_SOURCE
from delta_perception.models.lift_splat.cropping import CropPreprocessor
from test.support.scenes import make_camera


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_every_kernel_compiles(architecture):
    for source in (FILTER_AXIS_SOURCE, *suppression.KERNEL_SOURCES):
        assert compile_kernel(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("width", "height", "encoding"),
    [(1600, 900, "bgr8"), (641, 483, "rgba8"), (704, 256, "rgb8"), (1242, 375, "mono8"), (800, 600, "rgb16")],
)
def test_crop_matches_pillow_exactly(device, width, height, encoding):
    camera = make_camera(intrinsics=Intrinsics(width, height, 900.0, 900.0, width / 2, height / 2))
    dtype, channels = np.uint16 if "16" in encoding else np.uint8, {"rgba8": 4, "mono8": 1}.get(encoding, 3)
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, (height, width, channels), dtype)
    frame, output = (
        Frame(camera, 1, pixels, encoding),
        torch.ones(256, 704, 3, dtype=torch.uint8, device=device),
    )
    CropPreprocessor(camera, 256, 704, device)(frame, 2.0, output)
    rows = height * 704 // width
    expected = Image.fromarray(frame.to_rgb()).resize((704, rows)).crop((0, rows - 256, 704, rows))
    np.testing.assert_array_equal(output.cpu().numpy(), expected)


@pytest.mark.parametrize("distortion", [(), (-0.25, 0.05)])
def test_cropped_camera_projects_a_point_to_its_pixel(device, distortion):
    camera, point = (
        make_camera(intrinsics=Intrinsics(1600, 900, 1e3, 1e3, 780, 460, distortion=distortion), roll=3),
        (6, 3, 0),
    )
    pose, pixels = np.array(camera.ground_from_camera), np.zeros((900, 1600, 3), np.uint8)
    pixel = camera.intrinsics.project_points((point - pose[:3, 3]) @ pose[:3, :3])
    cv2.circle(pixels, pixel.round().astype(int).tolist(), 9, (255, 0, 0), cv2.FILLED)
    preprocessor, output = (
        CropPreprocessor(camera, 256, 704, device),
        torch.zeros(256, 704, 3, dtype=torch.uint8, device=device),
    )
    preprocessor(Frame(camera, 1, pixels), 1.0, output)
    actual = (output[..., 0] > 200).nonzero().float().mean(0).flip(0).cpu()
    np.testing.assert_allclose(actual, preprocessor.camera.project_points(np.array(point)), atol=1)


def run_suppression(rows, device, factors=(1.0, 3.0)):
    """Return the kept boxes' indices. `rows` are x, y, length, width, yaw and class, by descending score."""
    boxes = torch.ones(len(rows), 9)
    boxes[:, [0, 1, 3, 4, 6, 8]] = torch.tensor(np.array(rows), dtype=torch.float32)
    boxes = boxes.to(device)
    NonMaxSuppressor(factors, 0.2, device)(boxes)
    return boxes[:, 7].nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([(0, 0, 4, 1, 0.5, 0)], [0]),
        ([(0, 0, 4, 1, 0.5 + np.pi / 2, 0)], [0, 1]),  # perpendicular: IoU 1 / 7
        ([(0, 0, 0.5, 0.5, 0, 0)], [0, 1]),  # contained, but with a low IoU
        ([(0, 0, 0.5, 0.5, 0, 1)], [0]),  # its class has a size factor of 3
        # A suppressed box does not suppress others.
        ([(1.755, 0.959, 4, 1, 0.5, 0), (3.51, 1.918, 4, 1, 0.5, 0)], [0, 2]),
    ],
)
def test_box_that_overlaps_a_higher_scoring_kept_box_is_suppressed(device, others, expected):
    assert run_suppression([(0, 0, 4, 1, 0.5, 0), *others], device) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 33, 500, 512])
def test_gpu_suppression_matches_opencv(count):
    random = np.random.default_rng(count)
    rows = random.uniform((0, 0, 0.3, 0.3, -4, 0), (count**0.5 * 2, count**0.5 * 2, 6, 3, 4, 2), (count, 6))
    assert run_suppression(rows, torch.device("cuda")) == run_suppression(rows, torch.device("cpu"))

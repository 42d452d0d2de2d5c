from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from delta_perception.cameras import Frame, decode_image
from delta_perception.cameras.body_mask import BodyMask
from delta_perception.cameras.exposure import GainController
from delta_perception.cameras.rectification import Rectifier, get_upright_size
from test.support.encoded_images import make_raw_messages
from test.support.scenes import INTRINSICS, make_camera

NOISE = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)


def rectify_image(camera, pixels, device, size=None, encoding="rgb8", gain=1.0):
    rectifier = Rectifier(camera, *(size or get_upright_size(camera)), device)
    out = torch.empty(rectifier.camera.height, rectifier.camera.width, 3, dtype=torch.uint8, device=device)
    rectifier(Frame(camera, 1, pixels, encoding), gain, out)
    return rectifier.camera, out.cpu().numpy()


def test_rectification_is_the_identity_for_a_pinhole_camera_without_roll(device):
    assert (rectify_image(make_camera(), NOISE, device)[1] == NOISE).all()


@pytest.mark.parametrize(
    ("roll", "size", "gain"), [(0, (48, 64), 1.0), (0, (24, 32), 1.4), (20, (96, 128), 1.0)]
)
def test_every_encoding_matches_the_cpu_conversion(device, roll, size, gain):
    camera, cpu = make_camera(roll=roll, intrinsics=INTRINSICS.match_image_size(64, 48)), torch.device("cpu")
    for name, message in make_raw_messages(cv2.resize(NOISE[:12, :16], (64, 48)), padding=3).items():
        pixels, encoding = decode_image(message)
        expected = rectify_image(camera, Frame(camera, 1, pixels, encoding).to_rgb(), cpu, size, gain=gain)[1]
        assert (
            cv2.absdiff(rectify_image(camera, pixels, device, size, encoding, gain)[1], expected).max() <= 3
        ), name


def test_12_bit_values_in_mono16_keep_their_precision(device):
    pixels = NOISE[..., :1].astype(np.uint16) * 16
    assert (
        abs(
            rectify_image(make_camera(), pixels, device, None, "mono16", 16.0)[1] - NOISE[..., :1].astype(int)
        ).max()
        <= 1
    )


def test_masked_pixels_are_replaced_by_the_fill_value(device):
    is_masked = np.zeros((48, 64), bool)
    is_masked[:10, :16] = True
    camera = replace(make_camera(roll=180), mask=BodyMask(is_masked))
    image = rectify_image(camera, NOISE, device)[1]
    assert (image[380:, 480:] == image[-1, -1]).all()
    assert (image[:380] == NOISE[::-1, ::-1][:380]).all()
    assert (~Rectifier(camera, 480, 640, device).valid_mask).sum() == 100 * 160


@pytest.mark.parametrize(("roll", "pitch"), [(12, 20), (90, 20), (180, 20), (30, 88)])
@pytest.mark.parametrize(
    "intrinsics",
    [
        replace(INTRINSICS, distortion=(-0.25, 0.1, 0.002, 0.001, 0)),
        replace(INTRINSICS, fx=230, fy=230, model="equidistant", distortion=(-0.02, 0.01)),
    ],
)
def test_rectified_image_matches_the_rectified_camera_projection(device, intrinsics, roll, pitch):
    camera = make_camera(position=(1, -2, 3), yaw=40, pitch=pitch, roll=roll, intrinsics=intrinsics)
    optical_point = np.array([0.8, -0.5, 3.0])
    pixels = np.zeros((480, 640, 3), np.uint8)
    cv2.circle(
        pixels,
        (intrinsics.project_points(optical_point) * 16).round().astype(int).tolist(),
        5 * 16,
        (255, 0, 0),
        -1,
        shift=4,
    )
    rectified_camera, image = rectify_image(
        camera, pixels, device, [side // 2 for side in get_upright_size(camera)]
    )
    centroid = np.argwhere(image[..., 0] > 128).mean(0)[::-1]
    np.testing.assert_allclose(
        centroid,
        rectified_camera.project_points((np.array(camera.ground_from_camera) @ [*optical_point, 1])[:3]),
        atol=0.7,
    )
    assert abs(rectified_camera.rotation[2, 0]) < 1e-9
    if pitch < 80:
        assert np.degrees([rectified_camera.heading_rad, rectified_camera.pitch_rad]) == pytest.approx(
            [40, pitch]
        )


def test_downscaling_does_not_alias(device):
    stripes = np.zeros((480, 640, 3), np.uint8)
    stripes[:, ::2] = 254
    assert (
        abs(rectify_image(make_camera(), stripes, device, (96, 128))[1][:, 1:-1].astype(int) - 127).max() < 12
    )


def test_local_input_change_gives_a_local_output_change(device):
    changed = NOISE.copy()
    changed[200:220, 300:320] = 0
    before, after = (
        rectify_image(make_camera(roll=10), pixels, device, (240, 320))[1] for pixels in (NOISE, changed)
    )
    assert 80 < (before != after).any(-1).sum() < 250


def test_gain_restores_the_contrast_of_dark_images(device):
    gain_controller, dark_image = GainController(), NOISE // 10
    gain_controller.update(Frame(make_camera(), 1, dark_image))
    assert (
        0.7
        < rectify_image(make_camera(), dark_image, device, gain=gain_controller.gain)[1].std() / NOISE.std()
        < 1.1
    )


def test_gain_ignores_flicker_and_tracks_large_brightness_changes():
    gain_controller, gains = GainController(), []
    for brightness in (0.49, 0.53, 0.47, 0.54, 0.1, 1.0):
        gain_controller.update(Frame(make_camera(), 1, (NOISE * brightness).astype(np.uint8)))
        gains.append(gain_controller.gain)
    assert gains == [2, 2, 2, 2, 8, 1]

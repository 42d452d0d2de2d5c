from dataclasses import replace

import numpy as np
import pytest

from delta_perception.cameras import Rig, RigCamera
from delta_perception.cameras.body_mask import BodyMask
from delta_perception.geometry.transforms import LINK_FROM_OPTICAL, NotCalibratedError, build_pose
from delta_perception.settings import BackboneSettings
from delta_perception.sync.sensor_input import TF_STATIC_STREAM, TF_STREAM, StreamKey, StreamKind
from delta_perception.sync.synchronizer import FrameSetSynchronizer
from test.support.messages import make_camera_info, make_image_message, make_tf_message
from test.support.scenes import INTRINSICS, SECOND_NS, make_camera

POSE = np.array(make_camera(position=(0.4, -0.2, 1.5), yaw=25).ground_from_camera)
LINK_FROM_OPTICAL_POSE = np.block([[LINK_FROM_OPTICAL, np.zeros((3, 1))], [0, 0, 0, 1]])
MOUNT_TRANSFORMS = (
    ("base_link", "mount", POSE @ LINK_FROM_OPTICAL_POSE.T),
    ("mount", "optical", LINK_FROM_OPTICAL_POSE),
)
CAMERA_INFO = make_camera_info(INTRINSICS)
FRONT = RigCamera("front", "/front/image_raw")
FRONT_COLOUR, FRONT_INFO = StreamKey("front", StreamKind.COLOUR), StreamKey("front", StreamKind.CAMERA_INFO)


def make_translation(x=0.0, z=0.0):
    return build_pose((x, 0, z), (0, 0, 0, 1))


def create_synchronizer(*links, info=CAMERA_INFO, rig_camera=FRONT, rig_frame="", **settings):
    synchronizer = FrameSetSynchronizer(
        Rig((rig_camera,), rig_frame).resolve_topics(), BackboneSettings(**settings)
    )
    synchronizer.add_message(TF_STATIC_STREAM, make_tf_message(*links), 0)
    if info:
        synchronizer.add_message(FRONT_INFO, info, 0)
    return synchronizer


def resolve_camera_or_error(synchronizer, size=(480, 640), **header):
    [message_set] = synchronizer.add_message(
        FRONT_COLOUR, make_image_message(np.zeros(size, np.uint8), "mono8", **header), 0
    )
    frame_set, errors = synchronizer.decode_messages(message_set)
    return errors.get("front") or frame_set.frames["front"].camera


def test_camera_is_resolved_from_camera_info_and_tf():
    camera = resolve_camera_or_error(create_synchronizer(*MOUNT_TRANSFORMS), frame="/optical")
    assert (camera.intrinsics, camera.ground_frame) == (INTRINSICS, "base_link")
    np.testing.assert_allclose(camera.ground_from_camera, POSE, atol=1e-9)


@pytest.mark.parametrize(
    ("links", "frame", "height"),
    [
        ([("odom", "base_link", make_translation(x=3)), *MOUNT_TRANSFORMS], "base_link", 1.5),
        (
            [("base_footprint", "base_link", make_translation(z=0.2)), *MOUNT_TRANSFORMS],
            "base_footprint",
            1.7,
        ),
        (
            [("base_link", "base_footprint", make_translation(z=-0.2)), *MOUNT_TRANSFORMS],
            "base_footprint",
            1.7,
        ),
        (
            [
                ("earth", "map", make_translation(z=9)),
                ("map", "optical", POSE),
                ("map", "base_link", make_translation()),
            ],
            "map",
            1.5,
        ),
        ([("hall", "optical", POSE)], "hall", 1.5),
    ],
)
def test_ground_frame_is_inferred_as_the_base_frame_or_a_fixed_ancestor(links, frame, height):
    camera = resolve_camera_or_error(create_synchronizer(*links))
    assert (camera.ground_frame, camera.ground_from_camera[2][3]) == (frame, pytest.approx(height))


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda: create_synchronizer(*MOUNT_TRANSFORMS, info=None), "/front/camera_info"),
        (create_synchronizer, "no transform"),
        (lambda: create_synchronizer(*MOUNT_TRANSFORMS, frame="map"), "no transform from 'optical' to 'map'"),
        (lambda: create_synchronizer(MOUNT_TRANSFORMS[1]), "height of 0.00 m"),
    ],
)
def test_missing_calibration_is_reported_with_its_cause(factory, cause):
    error = resolve_camera_or_error(factory())
    assert isinstance(error, NotCalibratedError)
    assert "Camera front" in str(error)
    assert cause in str(error)


def test_uncalibrated_camera_is_rejected():
    assert "not calibrated" in str(
        resolve_camera_or_error(
            create_synchronizer(*MOUNT_TRANSFORMS, info=replace(CAMERA_INFO, k=np.zeros(9)))
        )
    )


def test_a_link_frame_is_reported_with_the_fix():
    assert str(resolve_camera_or_error(create_synchronizer(*MOUNT_TRANSFORMS), frame="mount")).endswith(
        "to 'optical'."
    )
    assert "link frame" in str(
        resolve_camera_or_error(create_synchronizer(MOUNT_TRANSFORMS[0]), frame="mount")
    )
    fixed = create_synchronizer(*MOUNT_TRANSFORMS, rig_camera=replace(FRONT, optical_frame="optical"))
    np.testing.assert_allclose(
        resolve_camera_or_error(fixed, frame="mount").ground_from_camera, POSE, atol=1e-9
    )


def test_moving_transform_is_interpolated_at_the_image_stamp_and_expires():
    synchronizer = create_synchronizer(*MOUNT_TRANSFORMS, frame="odom")
    for seconds, x in ((1, 0), (2, 4)):
        synchronizer.add_message(
            TF_STREAM,
            make_tf_message(("odom", "base_link", make_translation(x)), stamp_ns=seconds * SECOND_NS),
            0,
        )
    assert resolve_camera_or_error(synchronizer, stamp_ns=SECOND_NS * 5 // 4).ground_from_camera[0][
        3
    ] == pytest.approx(1.4)
    assert "1.0 s away" in str(resolve_camera_or_error(synchronizer, stamp_ns=3 * SECOND_NS))


def test_constant_extrinsics_are_accepted_on_the_tf_topic():
    synchronizer = create_synchronizer()
    synchronizer.add_message(TF_STREAM, make_tf_message(*MOUNT_TRANSFORMS), 0)
    np.testing.assert_allclose(
        resolve_camera_or_error(synchronizer, stamp_ns=9 * SECOND_NS).ground_from_camera, POSE, atol=1e-9
    )


def test_rig_pose_is_transformed_to_the_configured_ground_frame():
    rig_camera = replace(FRONT, intrinsics=INTRINSICS, ground_from_camera=make_camera().ground_from_camera)
    synchronizer = create_synchronizer(
        ("floor", "base", make_translation(z=0.3)),
        info=None,
        rig_camera=rig_camera,
        rig_frame="base",
        frame="floor",
    )
    assert resolve_camera_or_error(synchronizer).ground_from_camera[2][3] == pytest.approx(2.8)


def test_binning_roi_and_rectification_are_applied_to_the_intrinsics():
    distorted = replace(INTRINSICS, distortion=(-0.2,))
    point = np.array([0.3, -0.2, 2.0])
    cropped = resolve_camera_or_error(
        create_synchronizer(*MOUNT_TRANSFORMS, info=make_camera_info(distorted, 2, (100, 40, 200, 400))),
        size=(100, 200),
    )
    np.testing.assert_allclose(
        cropped.intrinsics.project_points(point),
        (distorted.project_points(point) - (100, 40) + 0.5) / 2 - 0.5,
    )
    rectified = resolve_camera_or_error(
        create_synchronizer(
            *MOUNT_TRANSFORMS,
            info=make_camera_info(distorted),
            rig_camera=RigCamera("front", "/front/image_rect"),
        )
    )
    np.testing.assert_allclose(
        rectified.intrinsics.project_points(point), INTRINSICS.project_points(point) * 0.9
    )


def test_decoding_ignores_calibration_received_after_the_frame_set():
    synchronizer = create_synchronizer(*MOUNT_TRANSFORMS)
    [message_set] = synchronizer.add_message(
        FRONT_COLOUR, make_image_message(np.zeros((480, 640), np.uint8), "mono8"), 0
    )
    synchronizer.add_message(FRONT_INFO, make_camera_info(replace(INTRINSICS, fx=900)), 0)
    assert synchronizer.decode_messages(message_set)[0].frames["front"].camera.intrinsics == INTRINSICS


def test_odometry_is_interpolated_then_extrapolated_then_expires():
    synchronizer, odometries = create_synchronizer(*MOUNT_TRANSFORMS), []
    for seconds, x in ((1, 0), (2, 4)):
        pose = build_pose((x, 7, 0), (0, 0, np.sin(0.25), np.cos(0.25)))
        synchronizer.add_message(
            TF_STREAM, make_tf_message(("odom", "base_link", pose), stamp_ns=seconds * SECOND_NS), 0
        )
    for tenths in (15, 21, 25):
        message = make_image_message(np.zeros((48, 64), np.uint8), "mono8", stamp_ns=tenths * SECOND_NS // 10)
        odometries.append(
            synchronizer.decode_messages(synchronizer.add_message(FRONT_COLOUR, message, 0)[0])[0]
            .frames["front"]
            .odometry
        )
    assert [(odometry.frame, odometry.x, odometry.y, odometry.yaw) for odometry in odometries[:2]] == [
        ("odom", pytest.approx(x), 7, pytest.approx(0.5)) for x in (2, 4.4)
    ]
    assert odometries[2] is None


@pytest.mark.parametrize("static", [True, False])
def test_changed_extrinsics_or_intrinsics_invalidate_the_cached_camera(static):
    synchronizer, heights = create_synchronizer(MOUNT_TRANSFORMS[1]), []
    for index, z_offset in enumerate((0, 0, 0, 0.5, 0.5, 0.7)):
        stamp_ns = SECOND_NS + index * SECOND_NS // 10
        synchronizer.add_message(
            TF_STATIC_STREAM if static else TF_STREAM,
            make_tf_message(
                ("base_link", "mount", make_translation(z=z_offset) @ MOUNT_TRANSFORMS[0][2]),
                stamp_ns=stamp_ns,
            ),
            0,
        )
        synchronizer.add_message(
            FRONT_INFO, make_camera_info(replace(INTRINSICS, fx=600) if index == 2 else INTRINSICS), 0
        )
        camera = resolve_camera_or_error(synchronizer, stamp_ns=stamp_ns)
        heights.append(camera.ground_from_camera[2][3])
        assert camera.intrinsics.fx == (600 if index == 2 else INTRINSICS.fx)
    assert heights == pytest.approx([1.5, 1.5, 1.5, 2.0, 2.0, 2.2])


def test_ground_height_allows_a_camera_at_the_height_of_base_link():
    low_transforms = (
        ("base_link", "mount", make_translation(z=-1.5) @ MOUNT_TRANSFORMS[0][2]),
        MOUNT_TRANSFORMS[1],
    )
    assert "ground_height_m" in str(resolve_camera_or_error(create_synchronizer(*low_transforms)))
    assert (
        resolve_camera_or_error(create_synchronizer(*low_transforms, ground_height_m=-0.3)).ground_z == -0.3
    )


def test_scaled_image_is_accepted_and_different_aspect_ratio_is_rejected():
    assert (
        resolve_camera_or_error(create_synchronizer(*MOUNT_TRANSFORMS), size=(240, 320)).intrinsics.fx
        == INTRINSICS.fx / 2
    )
    assert "different aspect ratio" in str(
        resolve_camera_or_error(create_synchronizer(*MOUNT_TRANSFORMS), size=(360, 640))
    )
    masked = replace(FRONT, mask=BodyMask(np.zeros((9, 16), bool)))
    assert "its mask is 16x9" in str(
        resolve_camera_or_error(create_synchronizer(*MOUNT_TRANSFORMS, rig_camera=masked))
    )


def test_repeated_zero_stamps_are_reported():
    synchronizer = create_synchronizer(*MOUNT_TRANSFORMS)
    for now_ns in range(3):
        assert (
            synchronizer.add_message(
                FRONT_COLOUR, make_image_message(np.zeros((48, 64), np.uint8), "mono8", stamp_ns=0), now_ns
            )
            == []
        )
    assert synchronizer.warnings["front"].startswith("Camera front: its stamps are zero")

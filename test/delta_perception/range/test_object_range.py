import numpy as np
import pytest

from bev_fusion.decoders.detection2d.observations import Observations
from delta_perception.cameras import DepthImage
from delta_perception.cameras.rectification import rectify_camera
from delta_perception.range.object_range import refine_object_ranges
from test.support.rooms import make_box, render_depth
from test.support.scenes import INTRINSICS, make_box_features, make_camera, make_person, project_box

CAMERA = make_camera(
    position=(0.3, 0, 1.0), pitch=5, roll=180, intrinsics=INTRINSICS.match_image_size(320, 240)
)
RECTIFIED_CAMERA = rectify_camera(CAMERA, 480, 640)
TRUE_POSITION = 6.0, 1.0
BODY, WALL = make_box(*TRUE_POSITION, 0.25, 1.72, width=0.5), make_box(8.5, 0, 0.1, 3, width=12)


def compute_position_errors(depth):
    """Return the position errors of the prior, from an undersized box, and of the refined range."""
    features = make_box_features(
        RECTIFIED_CAMERA, [("person", project_box(RECTIFIED_CAMERA, make_person(6.9, 1.157)))]
    )
    [prior_layer] = features.layers
    layers = prior_layer, refine_object_ranges(prior_layer, RECTIFIED_CAMERA, CAMERA, DepthImage(depth), 0.1)
    positions = (
        Observations.from_context(layer.context.numpy(), np.zeros(1, int), [RECTIFIED_CAMERA]).position
        for layer in layers
    )
    assert layers[1].depth.numpy() @ prior_layer.frustum.compute_depths() == pytest.approx(
        layers[1].context[0, -7].item(), abs=0.05
    )
    return [float(np.linalg.norm(position - TRUE_POSITION)) for position in positions]


@pytest.mark.parametrize(
    "other_boxes", [[], [WALL], [WALL, make_box(4, 0.6, 0.6, 1.05)]], ids=["alone", "wall", "desk"]
)
def test_depth_refines_the_range_to_the_object_surface(other_boxes):
    prior_error, refined_error = compute_position_errors(render_depth(CAMERA, [BODY, *other_boxes]))
    assert refined_error < 0.1 < 0.7 < prior_error


@pytest.mark.parametrize("boxes", [None, [make_box(2, 0.3, 0.1, 2, width=1)]], ids=["holes", "occluded"])
def test_prior_range_is_kept_if_the_object_has_no_depth(boxes):
    prior_error, refined_error = compute_position_errors(
        render_depth(CAMERA, boxes) if boxes else np.zeros((240, 320), np.uint16)
    )
    assert refined_error == prior_error

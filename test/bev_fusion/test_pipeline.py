import pickle
from dataclasses import replace

import numpy as np
import pytest

from bev_fusion.pipeline import FusionRejectedError, PerceptionPipeline
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import Frame, FrameSet
from delta_perception.errors import InputError
from delta_perception.models.model_file import LIFT_SPLAT, ModelFile
from delta_perception.settings import BackboneSettings
from test.support.scenes import SECOND_NS, make_camera
from test.support.tiny_model import write_tiny_model

CAMERAS = {name: replace(make_camera(), name=name) for name in ("left", "right")}


@pytest.fixture(scope="module")
def backbone_settings(tmp_path_factory):
    model_path = write_tiny_model(tmp_path_factory.mktemp("model"))
    return BackboneSettings(model=str(model_path), device="cpu", input_size=(64, 96))


@pytest.fixture
def pipeline(backbone_settings):
    return PerceptionPipeline(backbone_settings, FusionSettings(device="cpu"), list(CAMERAS))


def make_frame_set(*names, after_jump=False):
    intrinsics = CAMERAS["left"].intrinsics
    pixels = np.random.default_rng(0).integers(0, 256, (intrinsics.height, intrinsics.width, 3), np.uint8)
    frames = {name: Frame(CAMERAS[name], SECOND_NS, pixels, "rgb8") for name in names}
    return FrameSet(SECOND_NS, frames, after_jump)


def test_each_output_keeps_its_own_statistics(pipeline):
    first, repeated = (pipeline.process(make_frame_set("left", "right")) for _ in range(2))
    assert (first.backbone.work_share, repeated.backbone.work_share) == (1, 0)
    assert min(repeated.backbone_s, repeated.fusion_s) > 0
    assert repeated.result.detections == first.result.detections


@pytest.mark.parametrize("after_jump", [True, False], ids=["clock_jump", "reset_call"])
def test_a_reset_reaches_both_stages(pipeline, after_jump):
    pipeline.process(make_frame_set("left", "right"))
    assert pipeline.process(make_frame_set("left")).result.cameras == ("left", "right")
    if not after_jump:
        pipeline.reset()
    output = pipeline.process(make_frame_set("left", after_jump=after_jump))
    assert (output.backbone.work_share, output.result.cameras) == (1, ("left",))


def test_a_frame_under_another_cameras_key_is_rejected(pipeline):
    frame_set = FrameSet(SECOND_NS, {"right": make_frame_set("left").frames["left"]})
    with pytest.raises(InputError, match=r"frames\['right'\] is a frame of camera left"):
        pipeline.process(frame_set)


def test_models_of_different_families_are_rejected_on_construction(backbone_settings, tmp_path):
    other_path = tmp_path / "other.safetensors"
    ModelFile(LIFT_SPLAT, {}, {}).write(other_path)
    with pytest.raises(InputError, match="Set the same model in both"):
        PerceptionPipeline(backbone_settings, FusionSettings(model=str(other_path)), ["left"])


def test_a_fusion_error_is_pickled_without_the_features(pipeline):
    with pytest.raises(FusionRejectedError) as raised:
        pipeline.process(make_frame_set())
    restored = pickle.loads(pickle.dumps(raised.value))
    assert (type(restored), restored.args, vars(restored)) == (InputError, raised.value.args, {})

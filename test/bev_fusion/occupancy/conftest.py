import pytest

from bev_fusion.pipeline import PerceptionPipeline
from bev_fusion.settings import FusionSettings
from delta_perception.cameras import FrameSet
from delta_perception.settings import BackboneSettings
from test.support.tiny_model import write_tiny_model


class PipelineRunner:
    """Runs frames through a pipeline, and keeps the backbone's latest features and depth faults."""

    def __init__(self, pipeline):
        self.pipeline, self.backbone, self.fusion = pipeline, pipeline.backbone, pipeline.fusion

    def __call__(self, *frames):
        stamp_ns = max(frame.stamp_ns for frame in frames)
        output = self.pipeline.process(FrameSet(stamp_ns, {frame.camera.name: frame for frame in frames}))
        self.features, self.depth_faults = output.backbone.features, output.backbone.depth_faults
        return output.result


@pytest.fixture(scope="session")
def no_detection_model(tmp_path_factory):
    """A model that detects nothing when `classes` is ("car",)."""
    return str(write_tiny_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def runner_factory(no_detection_model, device):
    def make_runner(names=("front",), area=(-1, 8, -3, 4), fusion=(), **backbone_overrides):
        settings = {
            "model": no_detection_model,
            "classes": ("car",),
            "input_size": (64, 96),
            "dense": True,
        } | backbone_overrides
        backbone_settings = BackboneSettings(device=str(device), **settings)
        fusion_settings = FusionSettings(device=str(device), area=area, **dict(fusion))
        return PipelineRunner(PerceptionPipeline(backbone_settings, fusion_settings, names))

    return make_runner

import os

from bev_fusion.pipeline import PerceptionPipeline
from bev_fusion.settings import FusionSettings
from delta_perception.settings import BackboneSettings
from delta_tools.fitting.request import DEFAULT_BACKBONE_WEIGHTS
from test.support.simulated_rig import SimulatedRig

TINY_RIG = SimulatedRig(image_size=(96, 128), object_count=3)
UNSEEN_RIG = SimulatedRig(layout_seed=1, image_size=(96, 128), object_count=3)
CELL_SIZE_M = 0.2


def get_backbone_source():
    """Return the pretrained ResNet-18: the file in DELTA_PERCEPTION_TRUNK, or its Hugging Face name."""
    return os.environ.get("DELTA_PERCEPTION_TRUNK") or DEFAULT_BACKBONE_WEIGHTS


def create_pipeline(model_path, device, *, learned_free_space=True, **settings):
    settings |= {"model": model_path, "device": str(device)}
    return PerceptionPipeline(
        BackboneSettings(**settings),
        FusionSettings(learned_free_space=learned_free_space, **settings),
        [camera.name for camera in TINY_RIG.cameras],
    )


def create_stages(model_path, device, **settings):
    pipeline = create_pipeline(model_path, device, **settings)
    return pipeline.backbone, pipeline.fusion

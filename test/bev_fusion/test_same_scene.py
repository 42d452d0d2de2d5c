from delta_perception.settings import BackboneSettings
from test.support.same_scene import GEOMETRIES, TOLERANCE_M, RecordedScene, compute_hausdorff_distance
from test.support.tiny_model import get_model_source

# One encoding per family. Tests without a model check that the others decode to the same image.
ENCODINGS = ("bayer_grbg16 big-endian", "nv21", "mono8", "jpeg")


def test_detections_are_invariant_to_encoding_and_camera_geometry(data_directory, device):
    settings = BackboneSettings(device=str(device), model=get_model_source(), dense=True)
    scene = RecordedScene(data_directory / "terrace", 1500, settings)
    expected = scene.detect_people("rgb8")
    assert len(expected) >= 4
    # To save time on a CPU, each of the four cameras gets a different variant.
    trials = [ENCODINGS, ("binned", "rectified", "upside down", "fisheye")]
    trials += [(variant,) for variant in (*ENCODINGS, *GEOMETRIES) if device.type == "cuda"]
    for variants in trials:
        actual = scene.detect_people(*variants)
        assert len(actual) == len(expected), variants
        assert compute_hausdorff_distance(actual, expected) < TOLERANCE_M, variants

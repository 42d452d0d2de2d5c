import cv2
import pytest

from delta_perception.cameras import load_rig
from test.released import scene
from test.released.support import RIG_PATH, run_cli


@pytest.fixture(scope="session")
def scene_bag(tmp_path_factory):
    """A bag from `make-bag` with three frames of every camera in the stored rig file."""
    directory = tmp_path_factory.mktemp("scene")
    for name in load_rig(RIG_PATH).names:
        (directory / name).mkdir()
        (directory / f"{name}_depth").mkdir()
        for frame_index in range(3):
            image, depth_mm = scene.render_images("south" if name == "south" else "east", frame_index)
            cv2.imwrite(str(directory / name / f"{frame_index}.png"), image[..., ::-1])
            cv2.imwrite(str(directory / f"{name}_depth" / f"{frame_index}.png"), depth_mm)
    sources = [directory / name for name in load_rig(RIG_PATH).names]
    depth_options = [f"--depth={name}={directory / name}_depth" for name in scene.CAMERA_POSES]
    run_cli("make-bag", *sources, *depth_options, "--rig", RIG_PATH, "--out", directory / "bag")
    return directory / "bag"

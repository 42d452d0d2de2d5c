"""Measures how far the people detected in one frame set move when the image format changes.

python -m benchmark.same_scene DATA/terrace 1500 [FORM…]
"""

import sys
from pathlib import Path

import numpy as np

from delta_perception.settings import BackboneSettings
from test.support.encoded_images import make_compressed_messages, make_raw_messages
from test.support.same_scene import GEOMETRIES, RecordedScene, compute_hausdorff_distance
from test.support.tiny_model import get_model_source

if __name__ == "__main__":
    scene = RecordedScene(
        Path(sys.argv[1]), int(sys.argv[2]), BackboneSettings(model=get_model_source(), dense=True)
    )
    expected, blank = scene.detect_people("rgb8"), np.zeros((4, 4, 3), np.uint8)
    print("| Format | People | Maximum displacement, m |")
    for form in sys.argv[3:] or (*GEOMETRIES, *make_raw_messages(blank), *make_compressed_messages(blank)):
        actual = scene.detect_people(form)
        print(
            f"| {form} | {len(actual)} of {len(expected)} | "
            f"{compute_hausdorff_distance(actual, expected):.3f} |",
            flush=True,
        )

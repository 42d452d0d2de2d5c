from itertools import combinations

import av
import numpy as np
import pytest

from bev_fusion.grid import Grid
from bev_fusion.outputs.messages import DETECTIONS, OCCUPANCY, OUTPUTS, build_output_messages
from bev_fusion.result import Detection, FusionResult
from delta_perception.backbone_stage import CameraView
from delta_perception.cameras import RectifiedCamera
from delta_perception.interfaces import build_bag_message
from delta_tools.preview import PreviewRenderer, PreviewWriter, style
from delta_tools.preview.layout import compute_layout
from delta_tools.preview.scene import MarkerSet, PreviewScene

FORWARD_POSE = ((0, 0, 1, 0), (-1, 0, 0, 0), (0, -1, 0, 1), (0, 0, 0, 1))
GRID = Grid.from_area((0, 8, -3, 3))
FRONT_LEFT_DETECTION = Detection("person", 6, 2, 0.9, 0.5, 0.5, 1.8, 0.3, 0.9)


def make_view(name="a"):
    """Return a uniform grey view whose bottom right corner is recomputed."""
    changed = np.zeros((120, 160), bool)
    changed[90:, 120:] = True
    camera = RectifiedCamera(name, 160, 120, 100, 100, 79.5, 59.5, FORWARD_POSE, "world", 0)
    return CameraView(camera, np.full((120, 160, 3), 100, np.uint8), changed)


def make_messages(stamp_ns=1, detections=(FRONT_LEFT_DETECTION,), grid=GRID):
    cells = np.full(grid.shape, -1, np.int8)
    cells[:10, :10] = 100
    scores, coverage = np.zeros((1, *grid.shape), np.uint8), np.ones(grid.shape, np.uint8)
    result = FusionResult(
        stamp_ns, "world", grid, ("a",), ("person",), detections, cells, cells, scores, coverage
    )
    fields = build_output_messages(result)
    return [
        build_bag_message(OUTPUTS[topic].message_type, fields[topic]) for topic in (OCCUPANCY, DETECTIONS)
    ]


def render_panels(names=("a",), **options):
    scene = PreviewScene.from_messages(*make_messages(**options))
    renderer = PreviewRenderer(names, [make_view()], scene)
    image = renderer.render_frame([make_view()], scene, 0.2)
    return [image[box.slices] for box in (*renderer.layout.tiles, renderer.layout.map_panel)]


def locate_colour(colour, panel):
    """Return the median (x, y) of the pixels of `colour`, as fractions of the size of `panel`."""
    rows, columns = np.nonzero((panel == colour).all(axis=-1))
    return np.median(columns) / panel.shape[1], np.median(rows) / panel.shape[0]


def test_detection_is_drawn_at_its_position_in_tile_and_map():
    tile, map_panel = render_panels()
    assert locate_colour(style.PERSON, tile)[0] == pytest.approx((79.5 - 100 * 2 / 6) / 160, abs=0.03)
    x, y = locate_colour(style.PERSON, map_panel)
    assert x > 0.65
    assert y < 0.35


def test_grid_origin_is_at_the_bottom_left():
    x, y = locate_colour(style.OCCUPIED_COLOUR, render_panels()[-1])
    assert x < 0.2
    assert y > 0.7


def test_only_recomputed_pixels_are_tinted():
    tile = render_panels(detections=())[0].astype(int)
    is_tinted = tile[..., 0] > tile[..., 2] + 30
    assert is_tinted[-100:, -100:].all()
    assert is_tinted.mean() == pytest.approx(1 / 16, abs=0.005)


def test_camera_without_an_image_has_an_empty_tile():
    missing, present, _ = render_panels(names=("missing", "a"))
    assert tuple(missing[-1, 0]) == style.UNKNOWN_COLOUR
    assert tuple(present[-1, 0]) != style.UNKNOWN_COLOUR


@pytest.mark.parametrize("area", [(0, 0.1, 0, 0.1), (0, 400, 0, 0.5), (5000, 5001, -90, 90)])
def test_grids_of_extreme_size_or_offset_are_rendered(area):
    assert (render_panels(grid=Grid.from_area(area))[-1] == style.OCCUPIED_COLOUR).all(axis=-1).any()


@pytest.mark.parametrize("camera_count", [1, 2, 4, 6, 7, 24, 64])
@pytest.mark.parametrize("aspect", [9 / 16, 4 / 3, 3.3])
def test_tiles_and_map_fit_without_overlap(camera_count, aspect):
    layout = compute_layout(camera_count, aspect, 1.0)
    assert layout.width % 2 == layout.height % 2 == 0
    assert layout.width <= 1600
    boxes = [*layout.tiles, layout.map_panel]
    assert all(
        box.left + box.width <= layout.width and box.top + box.height <= layout.height for box in boxes
    )
    for first, second in combinations(boxes, 2):
        assert any(
            span.stop <= other_span.start or other_span.stop <= span.start
            for span, other_span in zip(first.slices, second.slices, strict=True)
        )


def test_video_is_browser_compatible_and_follows_the_timestamps(tmp_path):
    path = tmp_path / "preview.mp4"
    with PreviewWriter(path) as preview:
        for stamp_s in (10, 10.2, 10.25, 500, 3):  # a long gap, and a jump back
            image = preview.add_frame([make_view()], *make_messages(round(stamp_s * 1e9)))
    with av.open(path) as video:
        assert (video.streams.video[0].name, video.streams.video[0].codec_context.pix_fmt) == (
            "h264",
            "yuv420p",
        )
        frames = list(video.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.2, 0.25, 1.25, 1.251])
    assert np.abs(frames[-1].to_ndarray(format="rgb24").astype(int) - image).mean() < 2
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_free_cells_and_markers_are_drawn_at_their_positions_in_tile_and_map():
    cells = np.full(GRID.shape, -1, np.int8)
    cells[35:50, 20:40] = 0  # 2 to 4 m ahead, on the left
    scene = PreviewScene(1, "world", GRID, cells, [], [MarkerSet("missed", style.MISSED, points=[(4, -2)])])
    renderer = PreviewRenderer(["a"], [make_view()], scene)
    image = renderer.render_frame([make_view()], scene, 0.2)
    tile, map_panel = (image[box.slices] for box in (*renderer.layout.tiles, renderer.layout.map_panel))
    rows, columns = np.nonzero(tile[..., 1].astype(int) - tile[..., 0] > 30)
    assert (rows.min() / len(tile), columns.max() / tile.shape[1]) == pytest.approx(
        (85 / 120, 67.5 / 160), abs=0.01
    )
    assert locate_colour(style.MISSED, tile) == pytest.approx((130 / 160, 85 / 120), abs=0.02)
    assert locate_colour(style.FREE_COLOUR, map_panel)[1] < 0.5 < locate_colour(style.MISSED, map_panel)[1]

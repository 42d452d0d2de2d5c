import numpy as np
import pytest
import torch

from bev_fusion.decoders.lift_splat.views import build_model_grid
from bev_fusion.grid import OCCUPIED
from delta_perception.cameras.rectification import rectify_camera
from delta_perception.models.distilled.contact import build_contact_frustum, compute_contact_points
from delta_perception.models.distilled.lifting import IncrementalLifter, lift_logits
from delta_perception.settings import BackboneSettings
from delta_tools.fitting.model_config import build_model_config
from delta_tools.fitting.surfaces import BACKGROUND_LABEL, FLOOR_LABEL, OFFSET_STEP_PIXELS, SurfaceLabeller
from test.delta_tools.fitting.rigs import TINY_RIG
from test.support.simulated_rig import AREA, SimulatedRig, make_look_at_camera

IMAGE_SIZE = (96, 128)
CAMERA_POSES = {
    "high": ((4, 1, 3), (0, 0, 0)),
    "low and level": ((3, -1, 0.4), (0, 0, 0.4)),
    "overhead": ((1, 0, 4), (1, 0, 0)),
}


@pytest.mark.parametrize("pose_name", CAMERA_POSES)
def test_contact_point_lies_below_pixel_ray_at_bin_offset(pose_name):
    camera = make_look_at_camera("one", *CAMERA_POSES[pose_name], IMAGE_SIZE)
    config, rectified_camera = (
        build_model_config([camera], BackboneSettings(), AREA, 0.1, has_ranges=True),
        rectify_camera(camera, *IMAGE_SIZE),
    )
    points = (
        compute_contact_points(config, [rectified_camera], torch.device("cpu"))[0].double().numpy()
        + config.corner_m
    )
    in_range = (abs(points) < 20).all(-1)
    bins, rows, columns = np.nonzero(in_range)
    pixels = np.column_stack([columns, rows]) * 8 + 3.5
    contact_pixels = rectified_camera.project_points(np.column_stack([points[in_range], np.zeros(len(bins))]))
    assert len(bins) > 1000
    assert np.allclose(
        np.hypot(*(contact_pixels - pixels).T),
        build_contact_frustum(config).compute_depths()[bins] ** 2,
        atol=0.02,
    )
    offsets, rays = points[in_range] - rectified_camera.position[:2], rectified_camera.compute_rays(pixels)
    ray_lengths = (offsets * rays[:, :2]).sum(1) / (rays[:, :2] ** 2).sum(1)
    assert np.allclose(offsets, ray_lengths[:, None] * rays[:, :2], atol=2e-3)
    assert (rectified_camera.mount_height_m + ray_lengths * rays[:, 2] > -2e-3).all()


def test_depth_and_equivalent_cloud_give_contact_offsets_and_cell_states():
    rig, settings = SimulatedRig(object_count=1), BackboneSettings()
    config = build_model_config(rig.cameras, settings, AREA, 0.1, has_ranges=True)
    cameras, grid = (
        [rectify_camera(camera, *rig.image_size) for camera in rig.cameras],
        build_model_grid(config),
    )
    labeller, frames = (
        SurfaceLabeller(cameras, grid, settings),
        list(rig.render_frame_set(0, with_depth=True).frames.values()),
    )
    depth = frames[0].depth.values[..., None] / 1000
    cloud = (
        cameras[0].position
        + cameras[0].compute_rays(np.mgrid[: rig.image_size[1], : rig.image_size[0]].T) * depth
    ).reshape(-1, 3)
    [box], footprints = rig.get_labels(0), rig.compute_footprints(0, grid)
    top, base = cameras[0].project_points(np.array([(box.x, box.y, box.height), (box.x, box.y, 0)]))
    for labels, cells in (
        labeller(frames, None),
        labeller(list(rig.render_frame_set(0).frames.values()), cloud),
    ):
        column, row = (top / 2).astype(int)
        assert labels[0, row, column] * OFFSET_STEP_PIXELS == pytest.approx(np.hypot(*(top - base)), abs=1.5)
        assert (labels[0] == FLOOR_LABEL).mean() > 0.7
        assert (cells[footprints] == OCCUPIED).all()
        assert (cells == OCCUPIED).sum() < 2 * footprints.sum()


def test_missing_depth_region_is_not_labelled_as_floor():
    settings = BackboneSettings()
    grid = build_model_grid(build_model_config(TINY_RIG.cameras, settings, AREA, 0.2, has_ranges=True))
    frames = list(
        SimulatedRig(7, IMAGE_SIZE, object_count=0).render_frame_set(0, with_depth=True).frames.values()
    )
    frames[0].depth.values[40:80, 40:80] = 0
    labels, _ = SurfaceLabeller(
        [rectify_camera(camera, *IMAGE_SIZE) for camera in TINY_RIG.cameras], grid, settings
    )(frames, None)
    assert (labels[0, 25:35, 25:35] == BACKGROUND_LABEL).all()
    assert (labels[1, 25:35, 25:35] == FLOOR_LABEL).all()


def test_lifter_updates_only_recomputed_pixels_and_flags_only_active_ones(device):
    config = build_model_config(TINY_RIG.cameras, BackboneSettings(), AREA, 0.2, has_ranges=True)
    lifter, generator = IncrementalLifter(config, 2, device), torch.Generator().manual_seed(0)
    lifter.valid_mask[1, :3] = False
    logits = torch.zeros(2, 12, 16, 56, dtype=lifter.depth.dtype, device=device)
    recomputed = torch.ones_like(lifter.valid_mask)
    for _ in range(3):
        new_logits = torch.randn(logits.shape, generator=generator) * 2 - 6
        new_logits[0, 0, 0] = torch.nan
        was_active = lifter.context.any(-1)
        logits[recomputed] = new_logits.to(logits)[recomputed]
        lifter(logits.permute(0, 3, 1, 2), recomputed)
        depth, context = lift_logits(logits.float(), config.depth_bins)
        context = context.nan_to_num() * lifter.valid_mask[..., None]
        active = context.any(-1)
        assert 0.2 < active.float().mean() < 0.8
        assert torch.allclose(lifter.context.float(), context, atol=1e-3)
        assert torch.allclose(
            lifter.depth.permute(0, 2, 3, 1).float(), depth.where(active[..., None], 0), atol=1e-3
        )
        assert torch.equal(lifter.changed, recomputed & (active | was_active))
        recomputed = (torch.rand(recomputed.shape, generator=generator) < 0.5).to(device)

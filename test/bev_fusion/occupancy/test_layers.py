import numpy as np

from bev_fusion.grid import FREE, OCCUPIED, UNKNOWN, Grid
from bev_fusion.occupancy.layers import DetectionLayer, ModelOccupancyLayer, OccupancyInput, collect_evidence

INPUTS = OccupancyInput(
    Grid(0, 0, 1, 6, 1),
    detection_map=np.array([[UNKNOWN] * 3 + [80] * 3], np.int8),
    model_occupancy=np.array([[UNKNOWN, FREE, OCCUPIED] * 2], np.int8),
    range_measurements={},
)


def test_free_static_and_dynamic_evidence_stay_separate():
    evidence = collect_evidence([DetectionLayer(), ModelOccupancyLayer()], INPUTS)
    assert np.flatnonzero(np.any(evidence.free, 0)).tolist() == [1, 4]
    assert np.flatnonzero(np.any(evidence.static, 0)).tolist() == [2, 5]
    assert np.flatnonzero(np.any(evidence.dynamic, 0)).tolist() == [3, 4, 5]


def test_obstacles_override_free_in_any_layer_order():
    layers = [DetectionLayer(), ModelOccupancyLayer()]
    for ordered_layers in (layers, layers[::-1]):
        occupancy = collect_evidence(ordered_layers, INPUTS).to_occupancy()
        assert occupancy.dtype == np.int8
        assert occupancy.tolist() == [[UNKNOWN, FREE, *[OCCUPIED] * 4]]

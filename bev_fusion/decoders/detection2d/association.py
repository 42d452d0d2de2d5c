"""Groups observations into objects.

Rays of different objects also intersect, which creates false peaks. But an observation belongs to one object,
and a camera observes an object at most once. So the strongest peaks claim their observations first, which
removes the support of the false peaks.
"""

import heapq

import numpy as np

from bev_fusion.decoders.detection2d.observations import Observations

MAHALANOBIS_GATE = 16.0  # the maximum squared Mahalanobis distance between an object and its observation
CANDIDATE_SPACING_M = 0.2
SUPPORT_DECAY_SCALE = 8.0  # the squared Mahalanobis distance at which an observation's support is 1/e


def associate_observations(
    observations: Observations, peaks: np.ndarray, class_ids: np.ndarray
) -> np.ndarray:
    """Group the observations into objects. Return bool `[object, observation]`, one object per observation.

    `peaks` is the x and y of the score maxima, `[peak, 2]`, and `class_ids` is `[peak]`.
    """
    # Observations are candidates too: adjacent objects share a peak, and one outside the grid has none.
    points, class_ids = (
        np.concatenate([peaks, observations.position]),
        np.concatenate([class_ids, observations.class_id]),
    )
    # One candidate per spatial bin and class suffices, and keeps the work proportional to the camera count.
    bin_keys = np.column_stack([points // CANDIDATE_SPACING_M, class_ids]).tolist()
    selected = list(
        {tuple(bin_key): index for index, bin_key in reversed(list(enumerate(bin_keys)))}.values()
    )
    squared_distances = observations.compute_squared_mahalanobis(points[selected], class_ids[selected])
    support = np.where(
        squared_distances < MAHALANOBIS_GATE,
        observations.score * np.exp(-squared_distances / SUPPORT_DECAY_SCALE),
        0,
    )
    return _assign_observations(support, observations.camera_index)


def _assign_observations(support: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Greedily assign each camera's best unclaimed observation to the candidate with the most support.

    `support` is `[candidate, observation]`, and `cameras` each observation's camera index, ascending.
    """
    camera_offsets = np.flatnonzero(np.diff(cameras, prepend=-1))
    totals = np.maximum.reduceat(support, camera_offsets, axis=1).sum(1)
    rows, columns = np.nonzero(support)
    order = np.lexsort((support[rows, columns], rows))
    rows, columns = rows[order], columns[order]
    # Sorted by ascending support per candidate, so that a camera's best option overwrites its others.
    options = list(
        zip(support[rows, columns].tolist(), cameras[columns].tolist(), columns.tolist(), strict=True)
    )
    row_offsets = np.searchsorted(rows, np.arange(len(support) + 1)).tolist()

    queue = [(-total, row) for row, total in enumerate(totals.tolist()) if total]
    heapq.heapify(queue)
    owners, object_count, unclaimed_count = [-1] * len(cameras), 0, len(cameras)
    while queue and unclaimed_count:
        _, row = heapq.heappop(queue)
        best = {
            camera: (value, column)
            for value, camera, column in options[row_offsets[row] : row_offsets[row + 1]]
            if owners[column] < 0
        }
        if not best:
            continue
        total = sum(value for value, _ in best.values())
        # Support never increases, so a candidate that still leads after recomputation is the best.
        if queue and total < -queue[0][0]:
            heapq.heappush(queue, (-total, row))
            continue
        for _, column in best.values():
            owners[column] = object_count
        object_count, unclaimed_count = object_count + 1, unclaimed_count - len(best)
    for column in [column for column, owner in enumerate(owners) if owner < 0]:
        owners[column], object_count = object_count, object_count + 1
    return np.arange(object_count)[:, None] == owners

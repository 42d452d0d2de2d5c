import numpy as np
import pytest
from scipy.spatial.distance import cdist

from delta_tools.metrics import average_precision
from delta_tools.metrics.objects import GroundPoint, ObjectMetrics


def make_person_points(*rows):
    return [GroundPoint("person", *row) for row in rows]


def compute_summary(frames, max_distance_m=0.5):
    metrics = ObjectMetrics(max_distance_m)
    for detections, labels in frames:
        metrics.add_frame(detections, labels)
    return metrics.get_summary()


def generate_frames(seed, frame_count=30):
    """Yield detections and labels. Detections are noisy, missing, duplicated or false, with tied scores."""
    rng = np.random.RandomState(seed)  # its sequence is stable across numpy versions
    for _ in range(frame_count):
        labels = rng.uniform(0, 8, (rng.randint(7), 2))
        sampled_labels = labels[rng.randint(len(labels), size=len(labels))] if len(labels) else labels
        detections = np.vstack(
            [
                sampled_labels + rng.normal(0, 0.4, sampled_labels.shape),
                rng.uniform(0, 8, (rng.randint(2), 2)),
            ]
        )
        yield (
            make_person_points(*np.column_stack([detections, rng.randint(1, 20, len(detections)) / 20])),
            make_person_points(*labels),
        )


def test_metrics_match_their_definitions():
    labels = make_person_points((0, 0), (5, 0))
    scores = compute_summary(
        [
            (make_person_points((0.1, 0), (5, 0.3), (9, 9), (0, 0.2)), labels),
            (make_person_points((0, 0.2)), labels),
        ]
    )
    assert [scores[key] for key in ("matches", "misses", "false_positives")] == [3, 1, 2]
    assert [scores[key] for key in ("moda", "modp", "precision", "recall")] == pytest.approx(
        [0.25, 0.6, 0.6, 0.75]
    )


def test_matching_maximizes_pair_count_before_minimizing_distance():
    assert (
        compute_summary([(make_person_points((0.05, 0), (-0.45, 0)), make_person_points((0, 0), (0.5, 0)))])[
            "moda"
        ]
        == 1
    )


def test_detection_does_not_match_label_of_another_class():
    scores = compute_summary([([GroundPoint("car", 0, 0)], make_person_points((0, 0)))])
    assert (scores["moda"], scores["map"]) == (-1, 0)
    assert scores["classes"]["car"]["recall"] is scores["classes"]["person"]["precision"] is None


@pytest.mark.parametrize("seed", range(3))
def test_clear_metrics_match_motmetrics(seed):
    motmetrics = pytest.importorskip("motmetrics")
    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    for frame, (detections, labels) in enumerate(generate_frames(seed)):
        distance = cdist(
            *(np.reshape([point[1:3] for point in points], (-1, 2)) for points in (labels, detections))
        )
        # With new identities in every frame there are no switches, and MOTA is MODA.
        identities = (100 * frame + np.arange(count) for count in distance.shape)
        accumulator.update(*identities, np.where(distance <= 1, distance, np.nan))
    expected = (
        motmetrics.metrics.create()
        .compute(accumulator, metrics=["mota", "motp", "precision", "recall"])
        .iloc[0]
    )
    scores = compute_summary(generate_frames(seed), 1.0)
    assert [scores["moda"], 1 - scores["modp"], scores["precision"], scores["recall"]] == pytest.approx(
        list(expected)
    )


# By seed, the results of nuscenes-devkit 1.2's `accumulate` and `calc_ap` at 0.5, 1, 2 and 4 m.
DEVKIT_AP = {
    0: [0.107925171, 0.414458467, 0.584885434, 0.729108133],
    1: [0.172612624, 0.495483616, 0.532301276, 0.791344745],
    2: [0.156098185, 0.504762457, 0.592931355, 0.744683185],
}


@pytest.mark.parametrize("seed", DEVKIT_AP)
@pytest.mark.parametrize("batch_size", [1, 7, 4096])
def test_average_precision_matches_nuscenes_devkit(monkeypatch, seed, batch_size):
    monkeypatch.setattr(average_precision, "FETCH_BATCH_SIZE", batch_size)
    scores = compute_summary(generate_frames(seed))
    assert list(scores["classes"]["person"]["ap"].values()) == pytest.approx(DEVKIT_AP[seed], abs=1e-8)
    assert scores["map"] == pytest.approx(np.mean(DEVKIT_AP[seed]), abs=1e-8)

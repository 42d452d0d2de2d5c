import numpy as np
import pytest

pytest.importorskip("rclpy")

from test.support.endurance import measure_resident_mib


@pytest.mark.timeout(1800)
def test_node_memory_does_not_grow(device):
    """Leaking one image, grid or features message per frame set would add several MiB."""
    readings = np.array([memory for _, memory in measure_resident_mib(1000, str(device))])
    assert (readings[-1] - readings[3] < 2).all(), readings

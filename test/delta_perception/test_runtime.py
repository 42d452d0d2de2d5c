import os
import subprocess
import sys

import pytest

from delta_perception.runtime import OPENMP_SPIN_COUNT

CLI_THEN_TORCH_SCRIPT = """
from delta_tools.cli import main
try:
    main()
finally:
    import torch
"""


@pytest.mark.parametrize(
    ("user_environment", "expected_spin_count"),
    [({}, OPENMP_SPIN_COUNT), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_openmp_spin_count_is_reduced_unless_the_environment_overrides_it(
    user_environment, expected_spin_count
):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= user_environment | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", CLI_THEN_TORCH_SCRIPT, "--help"]
    stderr = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    assert f"GOMP_SPINCOUNT = '{expected_spin_count}'" in stderr

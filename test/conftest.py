import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# Their shared fixtures train or tune a model, which counts towards whichever test runs first.
TRAINING_DIRECTORIES = ("fitting", "tuning")
TRAINING_TIMEOUT_S = 3600


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in TRAINING_DIRECTORIES:
            item.add_marker(pytest.mark.timeout(TRAINING_TIMEOUT_S))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("DELTA_PERCEPTION_DATA")
    if not directory:
        pytest.skip("needs the recordings: set DELTA_PERCEPTION_DATA")
    return Path(directory).resolve()

import math

import pytest

from bev_fusion.settings import FusionSettings
from delta_perception.errors import InputError
from delta_perception.settings import BackboneSettings


def test_values_are_converted_to_their_declared_types():
    settings = FusionSettings.from_mapping({"area": [0, 4, -1, 2], "max_age_s": 1})
    assert repr((settings.area, settings.max_age_s)) == "((0.0, 4.0, -1.0, 2.0), 1.0)"


@pytest.mark.parametrize(
    ("settings_class", "values", "cause"),
    [
        (FusionSettings, {"min_scor": 0.5}, "Did you mean 'min_score'"),
        (FusionSettings, {"min_score": 50}, "at most 1"),
        (FusionSettings, {"area": [0, 0, 5, 5]}, "in that order"),
        (FusionSettings, {"area": [0, math.inf, 0, 5]}, "finite"),
        (FusionSettings, {"cell_size_m": 0.0001}, "at least"),
        (BackboneSettings, {"dense": "no"}, "bool"),
        (BackboneSettings, {"classes": "person"}, "list"),
        (BackboneSettings, {"input_size": [576]}, "height and a width"),
    ],
)
def test_invalid_value_is_rejected_with_the_setting_name(settings_class, values, cause):
    with pytest.raises(InputError, match=rf"{next(iter(values))}.*{cause}"):
        settings_class.from_mapping(values)

"""The fusion stage's settings."""

from dataclasses import dataclass

from delta_perception.errors import InputError
from delta_perception.settings import ModelSettings, declare_setting

MIN_CELL_M = 0.01


@dataclass(frozen=True)
class FusionSettings(ModelSettings):
    area: tuple[float, ...] = declare_setting(
        (),
        "The grid's x_min, x_max, y_min and y_max in metres. Empty: the rig file's, or else the ground "
        "within the cameras' usable range.",
    )
    cell_size_m: float = declare_setting(
        0.0,
        "The side of a grid cell. 0: 0.1 m, or coarser for a large area, to limit the cell count.",
        0.0,
        5.0,
    )
    min_score: float = declare_setting(0.5, "Objects with a lower score are not reported.", 0.05, 1.0)
    learned_free_space: bool = declare_setting(
        False,
        "Let a fitted model that was trained on floor mark cells as free from colour alone. It can "
        "misclassify a new type of obstacle as floor.",
    )
    max_age_s: float = declare_setting(
        0.25, "A camera whose last frame is this much older than the newest is excluded.", 0.0, 60.0
    )
    max_speed_m_s: float = declare_setting(
        1.0,
        "The assumed speed of a robot without odometry, used to exclude cameras whose frames are too old.",
        0.0,
        100.0,
    )
    blind_radius_m: float = declare_setting(
        1.0,
        "The scan starts this far from the ground frame's origin. Set it to where floor comes into view.",
        0.0,
        20.0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.cell_size_m < MIN_CELL_M:
            raise InputError(
                f"The setting cell_size_m is {self.cell_size_m}. It must be 0, or at least {MIN_CELL_M}."
            )
        area = self.area
        if area and (len(area) != 4 or area[0] >= area[1] or area[2] >= area[3]):
            raise InputError(
                f"The setting area is {list(area)}. Give x_min, x_max, y_min and y_max in that order, "
                "each minimum below its maximum."
            )

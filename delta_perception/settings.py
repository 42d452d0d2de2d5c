"""Settings, declared once: ROS parameters, command-line options and the reference page derive from them."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self, get_args, get_origin, get_type_hints

from delta_perception.errors import InputError

MAX_INPUT_SIDE = 2048
MIN_INPUT_SIDE = 64


def declare_setting(
    default: Any, description: str, minimum: float | None = None, maximum: float | None = None
) -> Any:
    """Return a dataclass field with the setting's description and inclusive limits as its metadata."""
    return field(default=default, metadata={"description": description, "limits": (minimum, maximum)})


@dataclass(frozen=True)
class Setting:
    """One declared setting. Its value is a `value_type`, or a tuple of them if `is_list`."""

    name: str
    value_type: type
    is_list: bool
    default: Any
    description: str
    minimum: float | None
    maximum: float | None

    def validate_value(self, value: Any) -> Any:
        """Return `value` converted to the declared type. Raise InputError for a wrong type or range."""
        if not self.is_list:
            return self._validate_item(value)
        if isinstance(value, str) or not hasattr(value, "__iter__"):
            raise InputError(f"The setting {self.name} must be a list, not {value!r}.")
        return tuple(self._validate_item(item) for item in value)

    def _validate_item(self, value: Any) -> Any:
        accepted_type = {float: Real, int: Integral}.get(self.value_type, self.value_type)
        if not isinstance(value, accepted_type) or isinstance(value, bool) != (self.value_type is bool):
            raise InputError(
                f"The setting {self.name} takes {self.value_type.__name__} values, not {value!r}."
            )
        converted = self.value_type(value)
        if self.value_type is float and not math.isfinite(converted):
            raise InputError(f"The setting {self.name} must be a finite number, not {value}.")
        if self.minimum is not None and converted < self.minimum:
            raise InputError(f"The setting {self.name} is {value}. It must be at least {self.minimum}.")
        if self.maximum is not None and converted > self.maximum:
            raise InputError(f"The setting {self.name} is {value}. It must be at most {self.maximum}.")
        return converted


@dataclass(frozen=True)
class Settings:
    """Base class that validates every value on construction, including by `dataclasses.replace`."""

    def __post_init__(self) -> None:
        for setting in self.get_declared_settings():
            object.__setattr__(self, setting.name, setting.validate_value(getattr(self, setting.name)))

    @classmethod
    def get_declared_settings(cls) -> list[Setting]:
        hints, settings = get_type_hints(cls), []
        for setting_field in fields(cls):
            is_list = get_origin(hints[setting_field.name]) is tuple
            value_type = get_args(hints[setting_field.name])[0] if is_list else hints[setting_field.name]
            description, limits = setting_field.metadata["description"], setting_field.metadata["limits"]
            settings.append(
                Setting(setting_field.name, value_type, is_list, setting_field.default, description, *limits)
            )
        return settings

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        names = [setting_field.name for setting_field in fields(cls)]
        for name in values:
            if name not in names:
                raise InputError(f"Unknown setting {name!r}. {format_suggestion(name, names)}")
        return cls(**values)


def format_suggestion(name: str, valid_names: list[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or else lists them all."""
    matches = difflib.get_close_matches(name, valid_names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Use one of: {', '.join(valid_names)}."


@dataclass(frozen=True)
class DeviceSettings(Settings):
    device: str = declare_setting("auto", "The compute device: auto, cpu, cuda or cuda:N.")


@dataclass(frozen=True)
class ModelSettings(DeviceSettings):
    """The settings that the backbone stage and the fusion stage share."""

    rig: str = declare_setting("", "A rig file. Its values override camera_info and tf.")
    model: str = declare_setting(
        "facebook/detr-resnet-50", "A model file, a directory, or a name on the Hugging Face hub."
    )
    dense: bool = declare_setting(False, "Recompute every pixel of every frame, without the engine.")
    threshold_scale: float = declare_setting(
        1.0,
        "Multiplies the model's thresholds. 0 equals the dense network; higher is faster and less accurate.",
        0.0,
        4.0,
    )


@dataclass(frozen=True)
class BackboneSettings(ModelSettings):
    frame: str = declare_setting(
        "", "The ground frame: z up, with the ground at z = ground_height_m. Empty: from the rig file or tf."
    )
    ground_height_m: float = declare_setting(
        0.0, "The ground's z in the ground frame; negative if that frame is above the ground.", -100.0, 100.0
    )
    max_wait_s: float = declare_setting(
        1.0,
        "The timeout for a late camera. The measured frame period applies if it is shorter.",
        0.001,
        600.0,
    )
    allow_other_rig: bool = declare_setting(
        False, "Run a model on cameras that clearly differ from those recorded in its model file."
    )
    input_size: tuple[int, ...] = declare_setting(
        (),
        "The network's input as height and width. Empty: chosen for each camera from its aspect ratio.",
        MIN_INPUT_SIDE,
        MAX_INPUT_SIDE,
    )
    classes: tuple[str, ...] = declare_setting(
        (), "The classes to detect. Empty: the common ones that stand on the ground."
    )
    max_range_m: float = declare_setting(
        60.0, "Objects farther from a camera than this are excluded.", 1.0, 200.0
    )
    odom_frame: str = declare_setting(
        "", "The fixed frame of a robot's odometry. Empty: the ground frame's `odom` ancestor in tf."
    )
    frozen_after_s: float = declare_setting(
        2.0,
        "A noisy camera that repeats one image for this long is frozen. 0 disables the checks for frozen "
        "and covered cameras, as a simulator needs.",
        0.0,
        3600.0,
    )
    obstacle_min_height_m: float = declare_setting(
        0.1,
        "Measured points at or above this height are obstacles. Those nearer to the ground plane are floor.",
        0.01,
        2.0,
    )
    obstacle_max_height_m: float = declare_setting(
        2.0, "Measured points above this height are overhead, and are ignored.", 0.02, 20.0
    )
    max_depth_m: float = declare_setting(
        10.0, "Measured points farther than this along the ground are ignored.", 0.5, 100.0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.obstacle_min_height_m >= self.obstacle_max_height_m:
            raise InputError(
                "The setting obstacle_min_height_m must be below obstacle_max_height_m, but they are "
                f"{self.obstacle_min_height_m} and {self.obstacle_max_height_m}."
            )
        if len(self.input_size) not in (0, 2):
            raise InputError(
                f"The setting input_size takes a height and a width, not {list(self.input_size)}."
            )

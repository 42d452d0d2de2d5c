"""Command-line options that derive from the declared settings."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Annotated, Any

import typer

from delta_perception.settings import Setting, Settings

# A fixed-length list follows one flag. Any other list is comma-separated, or repeats the flag.
LIST_METAVARS = {"area": "XMIN XMAX YMIN YMAX", "input_size": "HEIGHT WIDTH"}
SCALAR_METAVARS: dict[str | type, str] = {
    "rig": "FILE",
    "frame": "GROUND_FRAME",
    str: "NAME",
    float: "NUMBER",
    int: "N",
}

OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace existing results in DIR. Other files are kept.")
]
CamerasOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Use only this camera, by name or image topic. May be repeated."),
]
MaxFramesOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after N frame sets.")]


def expand_list_arguments(arguments: list[str]) -> list[str]:
    """Expand the launch-file forms `--area -5,5,-5,5` and `--area [-5,5,-5,5]` to `--area -5 5 -5 5`."""
    item_counts = {_format_flag(name): len(items.split()) for name, items in LIST_METAVARS.items()}
    expanded: list[str] = []
    for argument in arguments:
        flag, separator, value = argument.partition("=")
        if not (separator and flag in item_counts):
            flag, separator, value = expanded[-1] if expanded else "", "", argument
        items = value.strip("[]").replace(",", " ").split()
        expanded += [flag] * bool(separator) + items if len(items) == item_counts.get(flag) else [argument]
    return expanded


def _format_flag(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def add_settings_options(
    command: Callable[..., None], hidden: Collection[str] = (), descriptions: Mapping[str, str] | None = None
) -> Callable[..., None]:
    """Replace each `Settings` parameter of `command` with one option per declared setting.

    The help omits the settings named in `hidden`. `descriptions` overrides help texts, by setting name.
    """
    parameters = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Settings)
    }
    declared_settings = {
        setting.name: setting for group in groups.values() for setting in group.get_declared_settings()
    }

    @wraps(command, assigned=("__name__", "__doc__"))
    def run_command(**arguments: Any) -> None:
        values = {
            name: _parse_option_value(setting, arguments.pop(name))
            for name, setting in declared_settings.items()
        }
        for name, group in groups.items():
            arguments[name] = group(
                **{setting.name: values[setting.name] for setting in group.get_declared_settings()}
            )
        command(**arguments)

    command_parameters = [parameter for name, parameter in parameters.items() if name not in groups]
    options = [
        _build_parameter(setting, name in hidden, (descriptions or {}).get(name))
        for name, setting in declared_settings.items()
    ]
    signature = inspect.Signature([*command_parameters, *options])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {
        name: parameter.annotation for name, parameter in signature.parameters.items()
    }
    return run_command


def _build_parameter(setting: Setting, is_hidden: bool, description: str | None) -> inspect.Parameter:
    annotation: Any = setting.value_type
    default, metavar = setting.default, SCALAR_METAVARS.get(setting.name, SCALAR_METAVARS.get(annotation))
    if setting.name in LIST_METAVARS:
        metavar = LIST_METAVARS[setting.name]
        annotation, default = tuple[(annotation,) * len(metavar.split())], default or None  # type: ignore[misc]
    elif setting.is_list:
        annotation, default, metavar = list[str], list(default) or None, "A,B"
    option = typer.Option(
        default,
        _format_flag(setting.name),
        help=description or setting.description,
        metavar=metavar,
        hidden=is_hidden,
        show_default=bool(setting.default),
    )
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation
    )


def _parse_option_value(setting: Setting, option_value: Any) -> Any:
    if setting.is_list and setting.name not in LIST_METAVARS:
        return [
            setting.value_type(item.strip())
            for text in option_value or ()
            for item in text.split(",")
            if item.strip()
        ]
    return setting.default if option_value is None else option_value

"""Maps label classes to model classes."""

import re
import unicodedata
from collections.abc import Collection, Mapping

from delta_perception.errors import InputError
from delta_perception.settings import format_suggestion
from delta_tools.evaluation.label_table import ANY_CLASS

# Between the class names of COCO and of the driving data sets.
SYNONYMS = {"pedestrian": "person", "person": "pedestrian", "motorbike": "motorcycle"}
MAX_NAMES_LISTED = 8


def normalize_class_name(name: str) -> str:
    """Return `name` case-folded, NFKC-normalised and without punctuation."""
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())) or name


def match_classes(
    label_classes: Collection[str], model_classes: Collection[str], class_mapping: Mapping[str, str]
) -> dict[str, str]:
    """Return the model class for each label class, omitting those that the model lacks.

    `class_mapping` holds the --rename pairs. Raise InputError if no label class matches.
    """
    classes_by_key = {normalize_class_name(name): name for name in (ANY_CLASS, *model_classes)}
    for target in class_mapping.values():
        if normalize_class_name(target) not in classes_by_key:
            raise InputError(
                f"--rename: the model has no class {target!r}. "
                f"{format_suggestion(target, list(model_classes))}"
            )
    normalized_mapping = {
        normalize_class_name(name): normalize_class_name(target) for name, target in class_mapping.items()
    }
    matches = {}
    for name in label_classes:
        key = normalized_mapping.get(normalize_class_name(name), normalize_class_name(name))
        if model_class := classes_by_key.get(key) or classes_by_key.get(SYNONYMS.get(key, "")):
            matches[name] = model_class
    if label_classes and not matches:
        raise InputError(
            f"The model detects none of the labelled classes ({format_names(label_classes)}). Map each with "
            f"--rename LABEL=CLASS, where CLASS is one of: {', '.join(model_classes)}."
        )
    # An ANY_CLASS label can match any detection, so matching then ignores all classes.
    return dict.fromkeys(matches, ANY_CLASS) if ANY_CLASS in matches.values() else matches


def format_names(names: Collection[str]) -> str:
    suffix = f" and {len(names) - MAX_NAMES_LISTED} more" if len(names) > MAX_NAMES_LISTED else ""
    return ", ".join(sorted(names)[:MAX_NAMES_LISTED]) + suffix

"""Camera images to depth and context, recomputing only what changed between frames."""

from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# Lets a checkout find the generated `msg` package of the installed copy.
__path__ = extend_path(__path__, __name__)

if TYPE_CHECKING:
    from delta_perception.engine import DeltaNetwork, Thresholds, convert, tune

__all__ = ["DeltaNetwork", "Thresholds", "convert", "tune"]


def __getattr__(name: str) -> Any:
    # Lazy import: a subscriber that needs only the message types should not pay for importing torch.
    if name in __all__:
        from delta_perception import engine

        return getattr(engine, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Fuses the cameras' depth and context into bird's-eye-view (BEV) grids."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bev_fusion.pooling import ScatterMap, bev_pool

__all__ = ["ScatterMap", "bev_pool"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that modules that do not use torch avoid its import time.
    if name in __all__:
        from bev_fusion import pooling

        return getattr(pooling, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

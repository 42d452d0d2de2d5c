"""The QoS profiles, by use."""

from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy


def build_profile(depth: int, *, reliable: bool = True, latched: bool = False) -> QoSProfile:
    return QoSProfile(
        depth=depth,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
    )


# Reliable and volatile, as RViz's Map display expects. A best-effort subscriber connects too.
OUTPUT = build_profile(5)
# Deep enough for two frame sets of the largest rig, since every camera has its own message.
FEATURES = build_profile(128)
DIAGNOSTICS = build_profile(10)
TRANSFORMS = build_profile(100)
STATIC_TRANSFORMS = build_profile(100, latched=True)
IMAGES = build_profile(2)
CAMERA_INFO = build_profile(1)

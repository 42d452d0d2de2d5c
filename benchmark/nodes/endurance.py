"""Measures the nodes' memory over many frame sets, each published once the previous grid has arrived.

    python -m benchmark.nodes.endurance [--sets 50000] [--device cpu]

The robot has odometry, one camera with depth, and a small model. The navigation outputs have subscribers.
"""

import argparse
import os

from delta_tools.ros.environment import build_isolated_environment
from test.support.endurance import measure_resident_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=50_000)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    os.environ.update(build_isolated_environment())
    print("| Frame sets | backbone_node, MiB | fusion_node, MiB |")
    for completed_count, (backbone_mib, fusion_mib) in measure_resident_mib(options.sets, options.device):
        print(f"| {completed_count} | {backbone_mib:.1f} | {fusion_mib:.1f} |", flush=True)


if __name__ == "__main__":
    main()

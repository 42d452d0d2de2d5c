"""Writes docs/parameters.md from the declared settings: `make docs`."""

import json
import sys
from pathlib import Path

from bev_fusion.ros.fusion_node import FUSION_NODE
from bev_fusion.ros.settings import FeaturesInputSettings, OutputSettings
from delta_perception.ros.backbone_node import BACKBONE_NODE
from delta_perception.ros.settings import CameraInputSettings, NodeSettings
from delta_perception.settings import Setting

NODE_ONLY_SETTINGS = (NodeSettings, CameraInputSettings, FeaturesInputSettings, OutputSettings)
INTRODUCTION = """\
# Parameters

<!-- Written by `make docs` from the settings' declarations. Edit those, not this page. -->

Each setting is a ROS parameter, an argument of both launch files and, unless marked †, an option of
`delta-perception replay`:

```bash
ros2 run delta_perception fusion_node --ros-args -p area:='[-5, 5, -5, 5]' -p min_score:=0.7
ros2 launch delta_perception perception.launch.py rig:=rig.yaml area:=-5,5,-5,5 min_score:=0.7
delta-perception replay BAG --out results --area -5 5 -5 5 --min-score 0.7
```

To keep them in a file, copy `config/perception.yaml` and pass it as `params_file`. A node reads its
parameters in configure, and rejects changes until it is cleaned up. Only `threshold_scale` can be changed
while it runs. An unknown name or a value out of range stops the node with a message. `perception_node` takes
the parameters of both other nodes, except `features_reliability`.
"""


def format_reference_page() -> str:
    backbone, fusion = BACKBONE_NODE.get_declared_settings(), FUSION_NODE.get_declared_settings()
    sections = {
        "Every node": [setting for name, setting in backbone.items() if name in fusion],
        "backbone_node": [setting for name, setting in backbone.items() if name not in fusion],
        "fusion_node": [setting for name, setting in fusion.items() if name not in backbone],
    }
    lines = [INTRODUCTION]
    for title, settings in sections.items():
        lines += [f"## {title}\n", "| Name | Type | Default | Range | Meaning |", "|---|---|---|---|---|"]
        lines += [*map(_format_row, settings), ""]
    return "\n".join(lines)


def _format_row(setting: Setting) -> str:
    is_node_only = setting in [
        declared
        for settings_class in NODE_ONLY_SETTINGS
        for declared in settings_class.get_declared_settings()
    ]
    cells = (
        f"`{setting.name}`{' †' if is_node_only else ''}",
        f"list of {setting.value_type.__name__}" if setting.is_list else setting.value_type.__name__,
        f"`{json.dumps(setting.default)}`",
        "" if setting.minimum is None else f"{setting.minimum:g} to {setting.maximum:g}",
        setting.description,
    )
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(format_reference_page(), encoding="utf-8")

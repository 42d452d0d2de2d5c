# Copy this file, edit it, and pass it to a launch file as params_file. docs/parameters.md lists every parameter.
# ROS requires all numbers in a list to have the same type: [-5.0, 2.5], not [-5, 2.5].
#
# With single_process:=true, the launch files pass both sections to perception_node. To run that node by itself,
# put its parameters under /**/perception_node.

/**/backbone_node:
  ros__parameters:
    # Name the cameras by their topics, by a rig file, or both.
    # image_topics: [/front/image_raw, /rear/image_raw/compressed]
    # rig: /path/to/rig.yaml
    # frame: base_link
    ground_height_m: 0.0
    device: auto

/**/fusion_node:
  ros__parameters:
    # area: [-10.0, 10.0, -10.0, 10.0]
    cell_size_m: 0.0
    device: auto

"""Live cameras: ros2 launch delta_perception perception.launch.py image_topics:=TOPIC,TOPIC"""

from launch import LaunchDescription

from delta_tools.ros.launching import build_launch_description, build_node_actions


def generate_launch_description() -> LaunchDescription:
    return build_launch_description(build_node_actions)

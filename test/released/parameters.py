"""The released parameters and their defaults."""

MODEL_SETTINGS = {
    "device": "auto",
    "rig": "",
    "model": "facebook/detr-resnet-50",
    "dense": False,
    "threshold_scale": 1.0,
}
BACKBONE_SETTINGS = MODEL_SETTINGS | {
    "frame": "",
    "ground_height_m": 0.0,
    "max_wait_s": 1.0,
    "allow_other_rig": False,
    "input_size": [],
    "classes": [],
    "max_range_m": 60.0,
    "odom_frame": "",
    "frozen_after_s": 2.0,
    "obstacle_min_height_m": 0.1,
    "obstacle_max_height_m": 2.0,
    "max_depth_m": 10.0,
}
FUSION_SETTINGS = MODEL_SETTINGS | {
    "area": [],
    "cell_size_m": 0.0,
    "min_score": 0.5,
    "learned_free_space": False,
    "max_age_s": 0.25,
    "max_speed_m_s": 1.0,
    "blind_radius_m": 1.0,
}
LIFECYCLE_PARAMETERS = {"autostart": True, "input_timeout_s": 5.0, "warm_up_wait_s": 2.0}
CAMERA_PARAMETERS = {
    "image_topics": [],
    "depth_topics": [],
    "image_reliability": "auto",
    "calibration_timeout_s": 10.0,
}
BACKBONE_PARAMETERS = BACKBONE_SETTINGS | LIFECYCLE_PARAMETERS | CAMERA_PARAMETERS
FUSION_PARAMETERS = FUSION_SETTINGS | LIFECYCLE_PARAMETERS | {"grid_in_odom": False}
NODE_PARAMETERS = {
    "backbone_node": BACKBONE_PARAMETERS,
    "fusion_node": FUSION_PARAMETERS | {"features_reliability": "auto"},
    "perception_node": BACKBONE_PARAMETERS | FUSION_PARAMETERS,
}

# Overrides perception.yaml for a bag played in lock-step. The player sends nothing before the nodes are active,
# and nothing while they compile for the first frame set.

/**/backbone_node:
  ros__parameters:
    warm_up_wait_s: 0.0
    input_timeout_s: 120.0

/**/fusion_node:
  ros__parameters:
    warm_up_wait_s: 0.0
    input_timeout_s: 120.0

/**/perception_node:
  ros__parameters:
    warm_up_wait_s: 0.0
    input_timeout_s: 120.0

# A Nav2 local costmap that is fed by delta_perception. Merge it into your Nav2 parameter file, and adjust the frames
# and the robot's size. docs/robot.md explains each choice.

local_costmap:
  local_costmap:
    ros__parameters:
      global_frame: odom
      robot_base_frame: base_link
      robot_radius: 0.3
      rolling_window: true
      width: 10
      height: 10
      resolution: 0.1              # no finer than the grid, or there are gaps between its marks
      update_frequency: 10.0
      publish_frequency: 2.0
      track_unknown_space: true    # by default, unobserved cells are free
      plugins: [camera_layer, inflation_layer]

      camera_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        min_obstacle_height: -1.0
        max_obstacle_height: 2.0
        observation_sources: marks clearing
        marks:
          topic: /bev/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          expected_update_rate: 0.5      # timeout in seconds, after which the controller stops
          min_obstacle_height: -1.0
          max_obstacle_height: 2.0       # by default 0, which drops every point
          obstacle_min_range: 0.0
          obstacle_max_range: 10.0
        clearing:
          topic: /bev/scan
          data_type: LaserScan
          marking: false                 # a range can end at an unknown cell, not only at an obstacle
          clearing: true
          inf_is_valid: false
          observation_persistence: 0.3   # with 0, the last scan would keep clearing indefinitely
          expected_update_rate: 0.0      # there is no scan while no floor is observed
          min_obstacle_height: -1.0
          max_obstacle_height: 2.0
          raytrace_min_range: 1.0        # the fusion's blind_radius_m
          raytrace_max_range: 10.0

      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 0.6
        cost_scaling_factor: 3.0

# Uses every key of format version 1. The cameras east and south are those of scene.py.
version: 1
ground_frame: world
area: [-3.2, 3.2, -2.8, 2.8]
cameras:
  - name: east
    image_topic: /east/image_raw
    depth_topic: /east/depth/image_raw/compressedDepth
    info_topic: /east/camera_info
    optical_frame: east_optical
    width: 128
    height: 96
    K: [106, 0, 63.5, 0, 106, 47.5, 0, 0, 1]
    position: [4.6, 1.6, 3.2]
    roll_pitch_yaw_deg: [0, 35, -160]

  - name: south
    depth_topic: none
    width: 128
    height: 96
    K: [[106, 0, 63.5], [0, 106, 47.5], [0, 0, 1]]
    position: [-1.8, -4.4, 3.0]
    roll_pitch_yaw_deg: [0, 35, 68]

  - name: masked
    mask: mask.png
    width: 128
    height: 96
    K: [90, 0, 62, 0, 91, 48, 0, 0, 1]
    distortion_model: rational_polynomial
    D: [-0.2, 0.05, 0.001, 0.002, 0.003, 0.01, 0.02, 0.03]
    ground_from_camera: [[0, 0, 1, 0.5], [-1, 0, 0, 0.25], [0, -1, 0, 1.5], [0, 0, 0, 1]]

  - name: fisheye
    calibration: camchain.yaml
    calibration_camera: cam1
    T_world_camera: [[1, 0, 0, -0.5], [0, 0, 1, 0.75], [0, -1, 0, 2.0]]

cam0:
  camera_model: pinhole
  intrinsics: [80, 81, 64, 48]
  distortion_model: radtan
  distortion_coeffs: [-0.1, 0.01, 0, 0]
  resolution: [128, 96]
cam1:
  camera_model: pinhole
  intrinsics: [60, 61, 63, 47]
  distortion_model: equidistant
  distortion_coeffs: [0.01, 0.02, -0.003, 0.004]
  resolution: [128, 96]
  T_cn_cnm1: [[1, 0, 0, -0.1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]

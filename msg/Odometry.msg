# The ground frame's pose in a fixed frame. The ground is level, so yaw is its only rotation.

string frame   # empty if there is no odometry
float64 x
float64 y
float64 z
float64 yaw

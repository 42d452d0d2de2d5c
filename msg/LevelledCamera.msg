# A rectified camera: a pinhole model with no distortion and no roll. Pixel centres are at integer coordinates.

string name
uint32 width
uint32 height
float64 fx
float64 fy
float64 cx
float64 cy
float64[16] ground_from_camera   # row-major 4 x 4 extrinsics, from the optical frame: x right, y down, z forward
float64 ground_z                 # the ground's height in the ground frame

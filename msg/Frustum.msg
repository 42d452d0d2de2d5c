# The geometry of a layer's pixels and depth bins. Index i of an axis has the coordinate start + i * step.
#
# pinhole: rows and columns are in pixels of the rectified image, and depth is in metres along the optical axis.
# fan: a polar grid. Columns are bearings in radians, anticlockwise from the camera's heading, and depth is the range
#      along the ground in metres. Rows have no position: they separate the objects or surface types on one bearing.
# contact: rows and columns are as for pinhole. Depth is the square root of the ground-contact offset: the distance in
#      pixels, along the image of the vertical, from a pixel down to where its object touches the ground. Bin i is an
#      offset of (i * depth_step)^2, so bin 0 is floor. The last bin represents all larger offsets and is not pooled.
string projection

uint32 rows
uint32 columns
uint32 bins
float64 row_start
float64 row_step
float64 column_start
float64 column_step
float64 depth_start
float64 depth_step

# A score for each class in each cell of the ground grid.

std_msgs/Header header      # the newest image's stamp, and the ground frame
nav_msgs/MapMetaData info   # as in nav_msgs/OccupancyGrid
string[] classes

# Index (class * info.height + y) * info.width + x. 0 to 100, or -1 where no camera sees the cell.
# A score of 0 means that the class was not detected there, not that the cell is free.
int8[] data

# The features of one camera frame, sent from the backbone stage to the fusion stage.

std_msgs/Header header   # the image's stamp, and the ground frame
uint64 sequence          # this camera's frame counter

# Identifies the sender's frame set, so that a receiver can detect when the set is complete.
string source            # the same for all cameras of one backbone
builtin_interfaces/Time set_stamp
uint32 set_size

string model_hash
string[] classes
LevelledCamera camera    # the rectified camera
Odometry odometry        # at the image's stamp

# A camera that is COVERED or FROZEN is excluded. One that is DARK or STALLING (repeating an image, but not yet
# FROZEN) stays active, unless learned_free_space is set. A receiver treats an unknown value as a fault.
uint8 OK=0
uint8 COVERED=1
uint8 FROZEN=2
uint8 DARK=3
uint8 STALLING=4
uint8 health

float32 work_share       # the fraction of the dense network's multiplications computed for this frame set

Layer[] layers

# A distribution over depth and a context vector for each pixel of a frustum.

string name
Frustum frustum

# The unlisted pixels have not changed since the frame with this sequence number and stamp, so a receiver copies them
# from that frame or any later one. If these identify this message, it is a key frame and the unlisted pixels are zero.
uint64 key_sequence
builtin_interfaces/Time key_stamp

int32[] pixels       # row * frustum.columns + column, each at most once
PixelValues depth    # a value for each depth bin
PixelValues context  # a value for each channel

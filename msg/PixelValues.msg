# A row of `width` values for each pixel that a layer lists.

uint32 width

# Only one contiguous run of each row is sent, and the other values are zero, so a narrow depth distribution needs
# few values. If both arrays are empty, the full rows are sent.
uint16[] run_starts
uint16[] run_lengths

# float32 or float16, little-endian; or bits: full rows of 0 and 1, eight per byte, most significant bit first.
# A receiver rejects an unknown encoding.
string encoding
uint8[] data   # the runs, concatenated

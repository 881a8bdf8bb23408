"""Messages as other ROS packages encode them."""

import gzip
import struct


def compress_zstd(fields, compress=gzip.compress):
    """Return the fields of a CompressedImage of the zstd transport, given those of an Image."""
    layout = fields["height"], fields["width"], fields["is_bigendian"], fields["step"], len(fields["encoding"])
    header = struct.pack("<IIBII", *layout) + fields["encoding"].encode()
    return {"format": "zstd", "data": header + compress(bytes(fields["data"]))}

"""Camera motion, the time offset and the extrinsics between the depth and color cameras."""

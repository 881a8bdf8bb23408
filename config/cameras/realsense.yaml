# realsense-ros. Use native depth, because the driver's aligned depth is already upsampled.
color_topic: camera/camera/color/image_raw
depth_topic: camera/camera/depth/image_rect_raw
color_frame: camera_color_optical_frame
depth_frame: camera_depth_optical_frame
parameters:
  sync_tolerance: 0.035  # The streams are stamped independently; this covers 15 Hz.
  other_color_topic: camera/camera/color/image_rect_raw  # A D405 before driver 4.57.4

# realsense-ros with a D405. Before driver 4.57.4, its color topic is image_rect_raw, although it is not rectified.
# The driver converts the camera's 0.1 mm units to millimeters.
color_topic: camera/camera/color/image_rect_raw
depth_topic: camera/camera/depth/image_rect_raw
color_frame: camera_color_optical_frame
depth_frame: camera_depth_optical_frame
parameters:
  other_color_topic: camera/camera/color/image_raw
  sync_tolerance: 0.035

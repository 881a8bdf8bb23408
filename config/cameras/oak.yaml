# depthai-ros, whose node is named oak. It registers depth by default, and depth then has the color frame id.
color_topic: oak/rgb/image_raw
depth_topic: oak/stereo/image_raw
color_frame: oak_rgb_camera_optical_frame
depth_frame: oak_right_camera_optical_frame
parameters:
  sync_tolerance: 0.035  # The cameras are unsynchronized unless the device is configured otherwise.

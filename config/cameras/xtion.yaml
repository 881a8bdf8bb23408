# openni2_camera. It registers depth by default, and depth then has the color frame id.
color_topic: camera/rgb/image_raw
depth_topic: camera/depth/image_raw
color_frame: camera_rgb_optical_frame
depth_frame: camera_depth_optical_frame
parameters:
  other_depth_topic: camera/depth/image  # The only one since Jazzy

# zed-ros2-wrapper, with its default names. Depth is registered to the rectified left image, so the scale is 1.
color_topic: zed/zed_node/rgb/color/rect/image
depth_topic: zed/zed_node/depth/depth_registered
# Both images have the same CameraInfo. Unlike the color's topic for it, the depth's is the same in every version.
color_info_topic: zed/zed_node/depth/camera_info
color_frame: zed_left_camera_frame_optical
depth_frame: zed_left_camera_frame_optical
parameters:
  other_color_topic: zed/zed_node/rgb/image_rect_color  # Before version 5.1

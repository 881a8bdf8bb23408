# kinect_ros2. Color has no stamp or frame id, so images are matched by arrival time and CameraInfo gives the frame.
# The driver publishes no transform: set depth_to_color.
color_topic: kinect/image_raw
depth_topic: kinect/depth/image_raw
color_frame: kinect_rgb
depth_frame: kinect_depth

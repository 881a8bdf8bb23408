# kinect2_ros2. Start its bridge with publish_tf:=true.
# Raw and rectified images share a CameraInfo. Both work: the topic name decides whether distortion is applied.
color_topic: kinect2/hd/image_color
depth_topic: kinect2/sd/image_depth_rect  # Only this topic includes the calibrated depth shift.
color_frame: kinect2_rgb_optical_frame
depth_frame: kinect2_ir_optical_frame
parameters:
  other_depth_topic: kinect2/sd/image_depth

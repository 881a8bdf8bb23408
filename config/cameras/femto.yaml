# OrbbecSDK_ROS2 with a Femto. Keep depth_registration off. Its CameraInfo says plumb_bob, but all 8 coefficients apply.
color_topic: camera/color/image_raw
depth_topic: camera/depth/image_raw
color_frame: camera_color_optical_frame
depth_frame: camera_depth_optical_frame

# Azure_Kinect_ROS_Driver. With its color_format:=jpeg, add color_transport:=compressed.
color_topic: rgb/image_raw
depth_topic: depth/image_raw
color_frame: rgb_camera_link
depth_frame: depth_camera_link

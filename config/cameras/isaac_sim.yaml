# Isaac Sim's ROS 2 Camera graph, with its default names. Both images come from one camera and share `camera_info`.
color_topic: rgb
depth_topic: depth
color_frame: sim_camera
depth_frame: sim_camera

# OrbbecSDK_ROS2 with a Gemini or an Astra 2. gemini2.launch.py registers depth by default; the other launch files
# publish native depth.
color_topic: camera/color/image_raw
depth_topic: camera/depth/image_raw
color_frame: camera_color_optical_frame
depth_frame: camera_depth_optical_frame

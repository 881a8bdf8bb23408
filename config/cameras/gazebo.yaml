# Gazebo's rgbd_camera sensor with <topic>rgbd_camera</topic>, through ros_gz_bridge. The images share a CameraInfo.
# Give the sensor an optical frame. Otherwise the output has the link's frame, whose x axis points forward.
color_topic: rgbd_camera/image
depth_topic: rgbd_camera/depth_image
color_frame: camera_optical_frame
depth_frame: camera_depth_optical_frame

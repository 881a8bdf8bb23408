# Parameters for RTAB-Map's rgbd_odometry and rtabmap nodes. docs/downstream.md has the remappings.
/**:
  ros__parameters:
    frame_id: base_link
    subscribe_depth: true
    approx_sync: false  # Color, depth and CameraInfo have the same stamp.
    qos: 1  # Reliable: best effort loses large images.
    topic_queue_size: 5
    sync_queue_size: 10

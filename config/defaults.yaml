# The node's defaults; docs/node.md describes them. Copy this file to start a params_file.
/**:
  ros__parameters:
    scale: 0.0
    weights: sensor
    device: auto
    min_depth: 0.0
    max_depth: 0.0
    min_confidence: 0.0
    fill_reach: 2
    max_width: 2048
    depth_encoding: 32FC1
    cloud_stride: 0
    cloud_organized: true
    obstacle_voxel: 0.05
    align: true
    temporal: true
    depth_unit: 0.0
    depth_measures: z
    sync_tolerance: 0.02
    time_offset: 0.0
    calibration: ""
    color_transport: raw
    depth_transport: raw
    other_color_topic: ""
    other_depth_topic: ""
    # ROS cannot read an empty list, so this is left out until you need it:
    # depth_to_color: [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]

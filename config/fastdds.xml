<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS's default shared-memory segment is 0.5 MB, so best-effort subscribers lose nearly every image.
     This adds a larger one. It adds no network transport and leaves discovery as it is. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>hcgnet_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>134217728</segment_size>
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="hcgnet" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>hcgnet_shared_memory</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>

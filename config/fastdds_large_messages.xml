<?xml version="1.0" encoding="UTF-8"?>
<!--
  Fast DDS's own shared-memory segment is smaller than one camera image, so large images get lost. This profile makes
  it 64 MiB. It is the publisher that needs it: start camera drivers with FASTRTPS_DEFAULT_PROFILES_FILE set to this
  file, which is for Fast DDS 2. It leaves discovery to ROS_AUTOMATIC_DISCOVERY_RANGE.

  A reliable reader holds back everything after a lost packet until the writer's next heartbeat, by default for up to
  three seconds. Heartbeats go out only while something is unacknowledged.
-->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>67108864</segment_size>
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>network</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_messages" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
        <transport_id>network</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
  <data_writer profile_name="quick_repair" is_default_profile="true">
    <times>
      <heartbeatPeriod><sec>0</sec><nanosec>20000000</nanosec></heartbeatPeriod>
    </times>
  </data_writer>
</profiles>

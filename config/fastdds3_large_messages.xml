<?xml version="1.0" encoding="UTF-8"?>
<!--
  Fast DDS's default shared-memory segment is smaller than one camera image, so large images are lost. This profile sets
  it to 64 MiB. The publisher needs it: start camera drivers with FASTDDS_DEFAULT_PROFILES_FILE set to this
  file, which is for Fast DDS 3. It leaves discovery to ROS_AUTOMATIC_DISCOVERY_RANGE.

  After a lost packet, a reliable reader delays all later samples until the writer's next heartbeat, by default for up to
  three seconds. This profile sets the period to 20 ms. Heartbeats are sent only while a sample is unacknowledged.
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
      <heartbeat_period><sec>0</sec><nanosec>20000000</nanosec></heartbeat_period>
    </times>
  </data_writer>
</profiles>

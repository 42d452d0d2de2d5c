rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 300000000
  files:
  - duration:
      nanoseconds: 300000000
    message_count: 16
    path: features_bag.mcap
    starting_time:
      nanoseconds_since_epoch: 1700000040000000000
  message_count: 16
  relative_file_paths:
  - features_bag.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 1700000040000000000
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 8
    topic_metadata:
      name: /fitted/features
      offered_qos_profiles: ''
      serialization_format: cdr
      type: delta_perception/msg/Features
      type_description_hash: 
        RIHS01_e0ae5134885ffcb674cef1a29a0eb657f07347d9d3a8b1c4be4c9806312dab09
  - message_count: 8
    topic_metadata:
      name: /default/features
      offered_qos_profiles: ''
      serialization_format: cdr
      type: delta_perception/msg/Features
      type_description_hash: 
        RIHS01_e0ae5134885ffcb674cef1a29a0eb657f07347d9d3a8b1c4be4c9806312dab09
  version: 8

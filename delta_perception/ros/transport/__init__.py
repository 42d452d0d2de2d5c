"""Subscriptions, QoS and DDS configuration. All use of rclpy's private API is in this package."""

# Builds the rclpy bindings of the message package PACKAGE from PACKAGE_DIRECTORY/msg. Run by setup.py.
cmake_minimum_required(VERSION 3.20)
project(${PACKAGE})

find_package(ament_cmake REQUIRED)
include(../interfaces.cmake)

set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../../..")

# rclpy needs none of the C++ type support, which is half of the build.
find_package(rosidl_default_generators REQUIRED)
list(FILTER AMENT_EXTENSIONS_rosidl_generate_idl_interfaces EXCLUDE REGEX "_cpp:")
generate_messages("${PACKAGE_DIRECTORY}" SKIP_INSTALL)

add_custom_target(for_rclpy)
add_dependencies(for_rclpy ${PACKAGE}_s__rosidl_typesupport_c)

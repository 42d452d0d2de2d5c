# The colcon build. pip runs setup.py instead.
cmake_minimum_required(VERSION 3.20)
project(delta_perception)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
include(cmake/interfaces.cmake)

generate_messages("${CMAKE_CURRENT_SOURCE_DIR}")

# rosidl has installed a Python package of this name, with an empty __init__.py. The sources overlay it.
# CMake skips a file with the same timestamp as the installed one, so the empty file is removed first.
set(python_package "${PYTHON_INSTALL_DIR}/${PROJECT_NAME}")
if(NOT AMENT_CMAKE_SYMLINK_INSTALL)
  install(CODE "file(REMOVE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${python_package}/__init__.py\")")
endif()
install(DIRECTORY delta_perception/ DESTINATION "${python_package}"
  PATTERN "*.pyc" EXCLUDE PATTERN "__pycache__" EXCLUDE)
ament_python_install_package(bev_fusion)
ament_python_install_package(delta_tools)

install(
  PROGRAMS scripts/backbone_node scripts/fusion_node scripts/perception_node scripts/delta-perception
  DESTINATION lib/${PROJECT_NAME})
install(PROGRAMS scripts/delta-perception DESTINATION bin)
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME}
  PATTERN "*.pyc" EXCLUDE PATTERN "__pycache__" EXCLUDE)
install(DIRECTORY msg/standard DESTINATION share/${PROJECT_NAME}/msg)

ament_export_dependencies(rosidl_default_runtime)
ament_package()

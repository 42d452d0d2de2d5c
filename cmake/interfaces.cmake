# Shared by the colcon build and the pip build.

# Generates the current project's messages from package_directory/msg/*.msg.
# Further arguments are passed to rosidl.
macro(generate_messages package_directory)
  set(_message_dependencies builtin_interfaces geometry_msgs nav_msgs std_msgs)
  foreach(_dependency ${_message_dependencies})
    find_package(${_dependency} REQUIRED)
  endforeach()
  file(GLOB _messages CONFIGURE_DEPENDS RELATIVE "${package_directory}" "${package_directory}/msg/*.msg")
  list(TRANSFORM _messages PREPEND "${package_directory}:")
  rosidl_generate_interfaces(${PROJECT_NAME} ${_messages} ${ARGN} DEPENDENCIES ${_message_dependencies})
  remove_missing_include_directories()
endmacro()

# ROS's PyPI wheels export Python include directories of the machine that built them.
function(remove_missing_include_directories)
  get_directory_property(targets IMPORTED_TARGETS)
  list(FILTER targets INCLUDE REGEX "__rosidl_generator_py$")
  foreach(target ${targets})
    get_target_property(directories ${target} INTERFACE_INCLUDE_DIRECTORIES)
    if(directories MATCHES "^/opt/python/")
      set_target_properties(${target} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "")
    endif()
  endforeach()
endfunction()

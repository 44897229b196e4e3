# The shared library that users link as Regroup::regroup, and what `cmake --install` puts in place.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(regroup_shared SHARED)
add_library(Regroup::regroup ALIAS regroup_shared)
# These folders define a part of the public API, so all of their objects go into the library. The
# linker takes what it needs of the other folders from their static libraries.
foreach(folder base mesh device collective checkpoint state job optimizer weight_sync c_api)
  target_sources(regroup_shared PRIVATE $<TARGET_OBJECTS:regroup_${folder}>)
endforeach()
target_link_libraries(regroup_shared PRIVATE regroup_c_api regroup_optimizer regroup_weight_sync)
target_compile_features(regroup_shared INTERFACE cxx_std_20)
target_include_directories(regroup_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(regroup_shared PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
set_target_properties(regroup_shared PROPERTIES
  OUTPUT_NAME regroup EXPORT_NAME regroup LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)

if(NOT REGROUP_INSTALL)
  return()
endif()

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Regroup)
install(TARGETS regroup_shared EXPORT Regroup COMPONENT regroup)
install(TARGETS regroup_cli COMPONENT regroup)
install(DIRECTORY include/regroup TYPE INCLUDE COMPONENT regroup PATTERN detail EXCLUDE)
install(FILES LICENSE TYPE DOC COMPONENT regroup)
install(EXPORT Regroup NAMESPACE Regroup:: FILE RegroupConfig.cmake DESTINATION ${config_dir}
        COMPONENT regroup)
write_basic_package_version_file(RegroupConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/RegroupConfigVersion.cmake DESTINATION ${config_dir}
        COMPONENT regroup)

# The paths in regroup.pc are relative to that file, so that the prefix can be chosen at install
# time, or moved later.
file(RELATIVE_PATH includedir_from_pc
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/regroup.pc.in regroup.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/regroup.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT regroup)

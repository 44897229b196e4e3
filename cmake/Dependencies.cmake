# The libraries that Regroup is built from. All come from the system.

# pip gives its users no chance to run scripts/setup first.
option(REGROUP_SETUP "Install missing libraries with apt, as root or through sudo" ${SKBUILD})
if(REGROUP_SETUP)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup libraries)
endif()

option(REGROUP_PORTABLE "Build for scripts/wheel, with no trace of this machine's libraries" OFF)

find_package(Threads)
find_package(PkgConfig)
find_package(OpenSSL)
find_package(fmt QUIET)
find_package(spdlog QUIET)
find_package(nlohmann_json QUIET)
find_package(CLI11 QUIET)
find_path(ASIO_INCLUDE_DIR asio.hpp)
if(PkgConfig_FOUND)
  pkg_check_modules(hwy QUIET IMPORTED_TARGET libhwy>=1.0)
  pkg_check_modules(xxhash QUIET IMPORTED_TARGET libxxhash>=0.8.1)
  pkg_check_modules(httplib QUIET IMPORTED_TARGET cpp-httplib)
endif()

set(missing "")
foreach(library Threads PkgConfig OpenSSL fmt spdlog nlohmann_json CLI11 hwy xxhash httplib)
  if(NOT ${library}_FOUND)
    list(APPEND missing ${library})
  endif()
endforeach()
if(NOT ASIO_INCLUDE_DIR)
  list(APPEND missing asio)
endif()
if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "Regroup needs the development files of: ${missing}. On Debian or Ubuntu, "
                      "`${PROJECT_SOURCE_DIR}/scripts/setup libraries` installs them.")
endif()

set(fmt_target fmt::fmt)
set(spdlog_target spdlog::spdlog)
if(REGROUP_PORTABLE)
  # Their shared libraries would need a newer C++ library than the wheel may ask for.
  set(fmt_target fmt::fmt-header-only)
  set(spdlog_target spdlog::spdlog_header_only)
  set_target_properties(spdlog::spdlog_header_only PROPERTIES
    INTERFACE_LINK_LIBRARIES "Threads::Threads;fmt::fmt-header-only")
endif()

regroup_library(base
  SOURCES buffer.cpp checksum.cpp codec.cpp environment.cpp errors.cpp fault_latch.cpp
          foreign_launchers.cpp log.cpp network_interface.cpp options.cpp pages.cpp posix.cpp
          shared_library.cpp shared_region.cpp stopwatch.cpp units.cpp
          unix_socket.cpp user_key.cpp
          worker_output.cpp
  LINKS ${fmt_target} Threads::Threads)
target_link_libraries(regroup_base PRIVATE ${spdlog_target} PkgConfig::xxhash ${CMAKE_DL_LIBS})

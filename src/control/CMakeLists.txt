regroup_library(control
  SOURCES client.cpp connection.cpp elector.cpp etcd.cpp etcd_arbiter.cpp folder_arbiter.cpp
          fork_guard.cpp line.cpp lookout.cpp service.cpp tls.cpp wire.cpp
  LINKS regroup_checkpoint regroup_detect regroup_protocol)
target_include_directories(regroup_control SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
target_link_libraries(regroup_control
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::httplib OpenSSL::SSL OpenSSL::Crypto)

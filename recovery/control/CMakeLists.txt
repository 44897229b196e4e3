regroup_library(control
  SOURCES client.cpp etcd.cpp etcd_lease_store.cpp event_loop.cpp folder_lease_store.cpp
          fork_guard.cpp launcher_ipc.cpp leader_elector.cpp peer_monitor.cpp
          resumable_connection.cpp service.cpp tcp_connection.cpp tls.cpp wire.cpp
  LINKS regroup_checkpoint regroup_failpoint regroup_health regroup_protocol)
target_include_directories(regroup_control SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
target_link_libraries(regroup_control
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::httplib OpenSSL::SSL OpenSSL::Crypto)

regroup_library(state
  SOURCES checkpointer.cpp checkpointer_folder.cpp compare.cpp external_storage.cpp mirrors.cpp replica_range.cpp sharded_state.cpp state_entry.cpp
          state_table.cpp addresses.cpp transfer.cpp
  LINKS regroup_checkpoint regroup_collective regroup_failpoint regroup_health regroup_device regroup_protocol)

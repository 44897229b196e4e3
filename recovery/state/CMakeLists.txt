regroup_library(state
  SOURCES addresses.cpp checkpointer.cpp compare.cpp external_storage.cpp gathered_storage.cpp
          host_folders.cpp memory_tier.cpp mirrors.cpp part_copier.cpp parts.cpp restore.cpp state_reader.cpp
          replica_range.cpp sharded_state.cpp state_entry.cpp state_table.cpp transfer.cpp
  LINKS regroup_checkpoint regroup_collective regroup_device regroup_failpoint regroup_health
        regroup_protocol)

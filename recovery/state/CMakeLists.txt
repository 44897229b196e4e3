regroup_library(state
  SOURCES addresses.cpp checkpointer.cpp compare.cpp device_checksums.cpp external_storage.cpp
          gathered_storage.cpp host_folders.cpp memory_tier.cpp mirrors.cpp part_copier.cpp
          parts.cpp replica_range.cpp restore.cpp sharded_state.cpp state_entry.cpp
          state_reader.cpp state_table.cpp transfer.cpp
  LINKS regroup_checkpoint regroup_collective regroup_device regroup_failpoint regroup_health
        regroup_protocol)

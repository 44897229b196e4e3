regroup_library(repair
  SOURCES archive.cpp archive_folder.cpp compare.cpp lodging.cpp mirrors.cpp piece.cpp sharded_state.cpp state_entry.cpp
          state_table.cpp storage.cpp transfer.cpp
  LINKS regroup_checkpoint regroup_collective regroup_detect regroup_device regroup_protocol)

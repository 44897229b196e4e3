regroup_library(checkpoint
  SOURCES background_writer.cpp catalog.cpp checkpoint.cpp claim.cpp export.cpp files.cpp
          manifest.cpp memory_server.cpp memory_storage.cpp names.cpp part.cpp posix_storage.cpp
          reader.cpp record_log.cpp safetensors.cpp spill.cpp store.cpp writer.cpp
  LINKS regroup_base)
target_link_libraries(regroup_checkpoint PRIVATE nlohmann_json::nlohmann_json)

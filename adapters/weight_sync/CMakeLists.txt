regroup_library(weight_sync
  SOURCES box.cpp catalog.cpp download.cpp names.cpp plan.cpp receiver.cpp sender.cpp server.cpp
          settings.cpp snapshot.cpp sources.cpp weights.cpp wire.cpp
  LINKS regroup_job)
target_link_libraries(regroup_weight_sync PRIVATE nlohmann_json::nlohmann_json)

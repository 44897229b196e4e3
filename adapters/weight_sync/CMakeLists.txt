regroup_library(weight_sync
  SOURCES box.cpp catalog.cpp download.cpp names.cpp plan.cpp receiver.cpp sender.cpp
          sender_pool.cpp server.cpp settings.cpp snapshot.cpp weights.cpp wire.cpp
  LINKS regroup_job)

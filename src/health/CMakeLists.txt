regroup_library(health
  SOURCES liveness_lock.cpp poison_guard.cpp resources.cpp stack.cpp
  LINKS regroup_base ${CMAKE_DL_LIBS})

regroup_library(detect
  SOURCES fault_board.cpp injection.cpp lifeline.cpp poison_guard.cpp resources.cpp stack.cpp
  LINKS regroup_base regroup_mesh ${CMAKE_DL_LIBS})

regroup_library(failpoint
  SOURCES fault_board.cpp injection.cpp injector.cpp
  LINKS regroup_base regroup_mesh)

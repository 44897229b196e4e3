find_package(benchmark QUIET)
if(TARGET benchmark::benchmark_main)
  regroup_program(regroup-bench-planner SOURCES main.cpp
                  LINKS regroup_control benchmark::benchmark_main)
endif()

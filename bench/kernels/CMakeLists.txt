find_package(benchmark QUIET)
if(TARGET benchmark::benchmark_main)
  regroup_program(regroup-bench-kernels SOURCES main.cpp
                  LINKS regroup_kernels regroup_state benchmark::benchmark_main)
endif()

regroup_library(kernels
  SOURCES checksum.cpp exact_sum.cpp optimizer.cpp reduce.cpp targets.cpp xxh3.cpp
  LINKS regroup_base)
target_link_libraries(regroup_kernels PRIVATE PkgConfig::xxhash)
if(REGROUP_PORTABLE)
  target_sources(regroup_kernels PRIVATE portable_targets.cpp)
  target_include_directories(regroup_kernels SYSTEM PRIVATE ${hwy_INCLUDE_DIRS})
else()
  target_link_libraries(regroup_kernels PRIVATE PkgConfig::hwy)
endif()
# Highway includes each file again for every instruction set.
set_target_properties(regroup_kernels PROPERTIES UNITY_BUILD OFF)

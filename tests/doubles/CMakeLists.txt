# With this folder on LD_LIBRARY_PATH, any program of the project runs on the doubles.
set(folder ${PROJECT_BINARY_DIR}/tests/doubles/lib)

add_library(device_doubles MODULE
  driver.cpp machine.cpp nccl.cpp nvml.cpp nvml_header_check.cpp peer_sockets.cpp)
target_link_libraries(device_doubles PRIVATE regroup_base regroup_kernels regroup_cuda_headers)
# The kernels' wide loads alias their elements, as CUDA's do.
target_compile_options(device_doubles PRIVATE -O1 -fno-strict-aliasing)
# TSan takes the loader's freeing of a detached thread's dynamic storage for a race.
target_compile_options(device_doubles PRIVATE -ftls-model=initial-exec)
regroup_configure(device_doubles)
set_target_properties(device_doubles PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${folder} CXX_VISIBILITY_PRESET default UNITY_BUILD OFF)

find_path(REGROUP_NVML_INCLUDE_DIR nvml.h PATHS ${PROJECT_SOURCE_DIR}/.deps/nvml/include)
if(REGROUP_NVML_INCLUDE_DIR)
  target_include_directories(device_doubles SYSTEM PRIVATE ${REGROUP_NVML_INCLUDE_DIR})
endif()

find_package(CUDAToolkit REQUIRED QUIET)
file(MAKE_DIRECTORY ${folder})
foreach(name libcuda.so.1 libnccl.so.2 libnvidia-ml.so.1)
  file(CREATE_LINK libdevice_doubles.so ${folder}/${name} SYMBOLIC)
endforeach()

regroup_test(doubles_test LABEL chaos
  SOURCES comm_context_test.cpp job_test.cpp ../unit/collective/cluster.cpp
  LINKS chaos_harness collective_trials regroup_collective regroup_cuda_headers)
target_compile_definitions(doubles_test PRIVATE DOUBLES="$<TARGET_FILE:device_doubles>"
  DRIVER_STUB="$<TARGET_FILE:CUDA::cuda_driver>")
add_dependencies(doubles_test device_doubles regroup_cli regroup-train)

regroup_test(overlap_test LABEL overlap
  SOURCES overlap_test.cpp ../unit/collective/cluster.cpp
  LINKS collective_trials regroup regroup_collective regroup_control regroup_cuda_headers)
target_compile_definitions(overlap_test PRIVATE DOUBLES="$<TARGET_FILE:device_doubles>")
add_dependencies(overlap_test device_doubles)

# The collectives and the device layer, linked as they would be in a build without CUDA.
regroup_test(no_cuda_test LABEL unit
  SOURCES no_cuda_test.cpp ${PROJECT_SOURCE_DIR}/src/device/no_cuda.cpp
          "$<FILTER:$<TARGET_OBJECTS:regroup_device>,EXCLUDE,/(runtime|communicator)[.]cpp>"
          $<TARGET_OBJECTS:regroup_collective>
  LINKS regroup_kernels regroup_mesh regroup_trace regroup_transport ${CMAKE_DL_LIBS})

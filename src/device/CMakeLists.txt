option(REGROUP_CUDA "Support CUDA devices, if the toolkit and NCCL's header are found" ON)
set(REGROUP_CUDA_ARCHITECTURES "90-real;80-virtual" CACHE STRING
    "Devices to compile kernels for: N-real for machine code, N-virtual for PTX, N for both")

regroup_library(device
  SOURCES checksum_table.cpp cuda.cpp cuda_device.cpp event.cpp health.cpp host_device.cpp
          memory.cpp verdicts.cpp
  LINKS regroup_base regroup_kernels)

if(REGROUP_CUDA)
  find_package(CUDAToolkit 12.0 QUIET)  # The first version that can load kernels by name.
  find_path(REGROUP_NCCL_INCLUDE_DIR nccl.h
    HINTS ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
endif()
if(NOT (REGROUP_CUDA AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE
        AND REGROUP_NCCL_INCLUDE_DIR))
  message(STATUS "No CUDA: jobs will be limited to host memory")
  target_sources(regroup_device PRIVATE no_cuda.cpp)
  return()
endif()
message(STATUS "CUDA ${CUDAToolkit_VERSION}, for ${REGROUP_CUDA_ARCHITECTURES}")

# CUDA and NCCL are loaded at run time, so the build needs only their headers. The tests use the
# existence of this target to tell whether the build has CUDA.
add_library(regroup_cuda_headers INTERFACE)
target_include_directories(regroup_cuda_headers SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} ${REGROUP_NCCL_INCLUDE_DIR})

set(targets "")
foreach(architecture IN LISTS REGROUP_CUDA_ARCHITECTURES)
  if(NOT architecture MATCHES "^([0-9]+[a-z]?)(-real|-virtual)?$")
    message(FATAL_ERROR "REGROUP_CUDA_ARCHITECTURES has '${architecture}', not N[-real|-virtual]")
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-virtual")
    list(APPEND targets -gencode arch=compute_${CMAKE_MATCH_1},code=sm_${CMAKE_MATCH_1})
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-real")
    list(APPEND targets -gencode arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
  endif()
endforeach()

set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
add_custom_command(OUTPUT ${fatbin}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin -std=c++20 --fmad=false ${targets}
          "$<$<BOOL:${REGROUP_WERROR}>:--Werror=all-warnings>"
          -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}
          -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
  DEPENDS kernels.cu kernel_bodies.hpp kernel_support.hpp checksum_kernel.hpp
          ../kernels/elements.hpp ../kernels/exact_digits.hpp
          ${PROJECT_SOURCE_DIR}/include/regroup/buffer.hpp
  COMMAND_EXPAND_LISTS VERBATIM)

target_sources(regroup_device PRIVATE communicator.cpp runtime.cpp ${fatbin})
set_source_files_properties(runtime.cpp PROPERTIES OBJECT_DEPENDS ${fatbin})
# These two stay separate objects, so that no_cuda_test can link no_cuda.cpp in their place.
set_source_files_properties(communicator.cpp runtime.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(regroup_device PRIVATE $<BUILD_INTERFACE:regroup_cuda_headers>)
set(nccl_library_dir ${REGROUP_NCCL_INCLUDE_DIR}/../lib)
if(REGROUP_PORTABLE) # PyTorch's own wheels bring NCCL.
  set(nccl_library_dir "$ORIGIN/../nvidia/nccl/lib")
endif()
target_compile_definitions(regroup_device PRIVATE
  REGROUP_FATBIN="${fatbin}" REGROUP_NCCL_LIBRARY_DIR="${nccl_library_dir}")

add_library(buffers_trainer STATIC trainer.cpp)
target_link_libraries(buffers_trainer PUBLIC regroup)
target_compile_options(buffers_trainer PRIVATE -O1)
regroup_configure(buffers_trainer)

regroup_program(buffers_worker SOURCES worker.cpp LINKS buffers_trainer)
target_compile_options(buffers_worker PRIVATE -O0)
set_target_properties(buffers_worker PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

regroup_test(buffers_test LABEL unit SOURCES adoption_test.cpp
  LINKS buffers_trainer regroup_optimizer)
target_link_options(buffers_test PRIVATE LINKER:--wrap=mmap)  # To count what the library maps.

regroup_test(buffers_chaos_test LABEL chaos SOURCES chaos_test.cpp LINKS chaos_harness)
add_dependencies(buffers_chaos_test buffers_worker regroup_cli)

if(TARGET regroup_cuda_headers AND TARGET regroup-train)
  regroup_test(buffers_gpu_test LABEL gpu SOURCES gpu_test.cpp LINKS chaos_harness regroup)
  add_dependencies(buffers_gpu_test buffers_worker device_doubles regroup_cli)
  gtest_discover_tests(buffers_gpu_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    TEST_PREFIX "OnDoubles." PROPERTIES LABELS chaos TIMEOUT 180 ENVIRONMENT GPU_REQUIRED=1
    ENVIRONMENT_MODIFICATION
      LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/tests/doubles/lib)
endif()

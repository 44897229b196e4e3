configure_file(on_one_card ${PROJECT_BINARY_DIR}/tests/bin/on_one_card COPYONLY)

regroup_program(gpu_worker SOURCES worker.cpp LINKS collective_trials regroup regroup_collective regroup_device)
regroup_program(gpu_timing SOURCES timing.cpp LINKS regroup regroup_device regroup_cuda_headers)
foreach(program gpu_worker gpu_timing)
  target_compile_options(${program} PRIVATE -O1)
  set_target_properties(${program} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endforeach()

regroup_test(gpu_test LABEL gpu SOURCES job_test.cpp kernels_test.cpp state_test.cpp
  LINKS chaos_harness regroup regroup_device)
add_dependencies(gpu_test
  device_doubles gpu_timing gpu_worker regroup_cli regroup-perf regroup-train)

# The same tests again on the doubles, so that they are known to work before they run on a GPU.
gtest_discover_tests(gpu_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_PREFIX "OnDoubles."
  PROPERTIES LABELS chaos TIMEOUT 180 ENVIRONMENT GPU_REQUIRED=1
  ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/tests/doubles/lib)

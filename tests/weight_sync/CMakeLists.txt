regroup_program(sync_worker SOURCES worker.cpp LINKS regroup_weight_sync)
set_target_properties(sync_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

regroup_test(sync_layout_test LABEL unit SOURCES layout_test.cpp serving_test.cpp
  LINKS regroup_weight_sync)
regroup_test(sync_test LABEL chaos
  SOURCES faults_test.cpp ../chaos/hosts.cpp
  LINKS chaos_harness regroup_weight_sync)
add_dependencies(sync_test sync_worker regroup_cli)
target_compile_definitions(sync_test PRIVATE EXAMPLE="${PROJECT_SOURCE_DIR}/examples/sync/run"
  DOUBLES="${PROJECT_BINARY_DIR}/tests/doubles/lib/libdevice_doubles.so")
if(TARGET regroup-sync-example)
  add_dependencies(sync_test regroup-sync-example)
endif()

foreach(target sync_worker sync_layout_test sync_test)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/examples)
endforeach()

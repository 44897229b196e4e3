add_library(chaos_harness STATIC chaos_summary.cpp journals.cpp process.cpp scenario.cpp)
target_link_libraries(chaos_harness PUBLIC regroup_base regroup_trace GTest::gtest
  PRIVATE regroup_control nlohmann_json::nlohmann_json)
target_compile_options(chaos_harness PRIVATE -O1)
regroup_configure(chaos_harness)

regroup_program(chaos_worker SOURCES worker.cpp LINKS regroup_optimizer)
target_compile_options(chaos_worker PRIVATE -O1)
set_target_properties(chaos_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

regroup_program(chaos_raw_worker SOURCES early_exits.cpp raw_worker.cpp LINKS regroup)
target_compile_options(chaos_raw_worker PRIVATE -O1)
set_target_properties(chaos_raw_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

regroup_test(chaos_test LABEL chaos
  SOURCES
    checkpoint_test.cpp
    commit_point_test.cpp
    common_failures_test.cpp
    endings_test.cpp
    faults_test.cpp
    folder_test.cpp
    memory_test.cpp
    launcher_test.cpp
    membership_test.cpp
    mesh_test.cpp
    schedule_test.cpp
    snapshot_test.cpp
    soak_test.cpp
  LINKS chaos_harness regroup_chaos regroup_control)
add_dependencies(chaos_test chaos_worker chaos_raw_worker regroup_cli)
if(TARGET regroup-train)
  add_dependencies(chaos_test regroup-train)
endif()

regroup_test(cluster_test LABEL chaos
  SOURCES cluster_test.cpp hosts.cpp launch_test.cpp
  LINKS chaos_harness)
target_compile_definitions(cluster_test PRIVATE
  UNPACKED_ETCD="${PROJECT_SOURCE_DIR}/.deps/etcd/usr/bin/etcd")
add_dependencies(cluster_test chaos_worker regroup_cli)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_SOURCE_DIR}/serial.cmake)

regroup_test(failover_test LABEL chaos
  SOURCES etcd_test.cpp failover_test.cpp
  LINKS chaos_harness regroup_control)
add_dependencies(failover_test chaos_worker regroup_cli)

find_program(REGROUP_ETCD etcd PATHS ${PROJECT_SOURCE_DIR}/.deps/etcd/usr/bin)
set_property(SOURCE etcd_test.cpp APPEND PROPERTY
  COMPILE_DEFINITIONS REGROUP_ETCD="${REGROUP_ETCD}")

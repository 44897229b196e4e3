regroup_program(blame_worker SOURCES worker.cpp LINKS regroup)
target_compile_options(blame_worker PRIVATE -O1)
set_target_properties(blame_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

regroup_test(blame_test LABEL chaos SOURCES blame_test.cpp LINKS chaos_harness)
add_dependencies(blame_test blame_worker chaos_worker regroup_cli)
if(TARGET regroup_python)
  target_compile_definitions(blame_test PRIVATE
    PYTHON="${test_python}"
    PYTHON_PACKAGES="${PROJECT_BINARY_DIR}/python"
    PYTHON_WORKER="${CMAKE_CURRENT_SOURCE_DIR}/worker.py")
  add_dependencies(blame_test regroup_python)
endif()

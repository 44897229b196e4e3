regroup_test(checkpoint_test LABEL unit
  SOURCES claim_test.cpp memory_test.cpp power_cut_test.cpp reader_test.cpp store_test.cpp
  LINKS regroup_checkpoint)

regroup_program(write_sample SOURCES write_sample.cpp LINKS regroup_checkpoint)
set_target_properties(write_sample PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# The interpreter is looked for when the test runs, since scripts/setup may install it after CMake.
add_test(NAME Safetensors.PythonReadsShardsAndExports
  COMMAND sh -c [[test -x "$0" && exec "$0" "$@" || (echo "skipped: no $0" && exit 77)]]
          ${PROJECT_SOURCE_DIR}/.deps/venv/bin/python ${CMAKE_CURRENT_SOURCE_DIR}/python_test.py
          $<TARGET_FILE:regroup_cli> $<TARGET_FILE:write_sample>)
set_tests_properties(Safetensors.PythonReadsShardsAndExports PROPERTIES
  LABELS unit SKIP_RETURN_CODE 77 TIMEOUT 180)

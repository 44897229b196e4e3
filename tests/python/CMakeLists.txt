if(NOT TARGET regroup_python)
  add_test(NAME Python.Extension COMMAND sh -c "echo 'skipped: see scripts/setup test'; exit 77")
  set_tests_properties(Python.Extension PROPERTIES LABELS python SKIP_RETURN_CODE 77)
  return()
endif()

set(names arithmetic backend compare core cuda data endings examples fork_server lightning
          like_gloo megatron mutations parts refusals replacements shards source state steps
          torchrun training transformers variables warm_spares weight_sync)
if(NOT REGROUP_SANITIZE)
  list(APPEND names package) # It builds a wheel, which would have no sanitizer.
endif()

# One CTest test for each file, not each function: every process that imports PyTorch costs seconds.
foreach(name ${names})
  add_test(NAME Python.${name}
    COMMAND ${test_python} -m pytest -q test_${name}.py
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Python.${name} PROPERTIES
    LABELS python TIMEOUT 600 PROCESSORS 2 ENVIRONMENT BUILD_TREE=${PROJECT_BINARY_DIR})
endforeach()

add_test(NAME Python.generated
  COMMAND ${test_python} -B -m generator 1 1000 --seconds 60
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(Python.generated PROPERTIES LABELS python TIMEOUT 600 PROCESSORS 2
  ENVIRONMENT "BUILD_TREE=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python")

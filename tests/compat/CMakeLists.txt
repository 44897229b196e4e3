# What is in v1/ is frozen: see docs/api.md. Its programs link the shared library, as users' do.
foreach(language c cpp)
  regroup_program(compat_${language} SOURCES v1/trainer.${language} LINKS Regroup::regroup)
  target_compile_options(compat_${language} PRIVATE -O0)
  set_target_properties(compat_${language} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endforeach()

# No user calls the lease store, so its reader follows the code, and only its sample is frozen.
regroup_program(compat_lease_store SOURCES lease_store_test.cpp
  LINKS regroup_control GTest::gtest_main)
set_target_properties(compat_lease_store PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

function(compat_test name label)
  add_test(NAME Compat.${name}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check $<TARGET_FILE:regroup_cli> ${ARGN})
  set_tests_properties(Compat.${name} PROPERTIES LABELS ${label} TIMEOUT 180
    ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;OMP_NUM_THREADS=1")
endfunction()

compat_test(cpp package train cpp 3 $<TARGET_FILE:compat_cpp>)
compat_test(c package train plain 3 $<TARGET_FILE:compat_c>)
compat_test(later_format package later plain $<TARGET_FILE:compat_c>)
compat_test(run_folder package read run)
compat_test(verdicts package verdicts slots)
compat_test(lease_store package unpack lease_store $<TARGET_FILE:compat_lease_store>)
if(TARGET regroup_python)
  compat_test(python python train plain 3 ${test_python} ${CMAKE_CURRENT_SOURCE_DIR}/v1/trainer.py)
  compat_test(torch python train torch 2 ${test_python} ${CMAKE_CURRENT_SOURCE_DIR}/v1/torch_trainer.py)
  compat_test(index_and_ledger python resume index 3 ${test_python}
    ${CMAKE_CURRENT_SOURCE_DIR}/v1/index_trainer.py)
  compat_test(slots python resume slots 3 ${test_python}
    ${CMAKE_CURRENT_SOURCE_DIR}/v1/slots_trainer.py)
  compat_test(variables python resume variables 3 ${test_python}
    ${CMAKE_CURRENT_SOURCE_DIR}/v1/variables_trainer.py)
  compat_test(zero python resume zero 3 ${test_python}
    ${CMAKE_CURRENT_SOURCE_DIR}/v1/zero_trainer.py)
  foreach(framework transformers lightning)
    compat_test(${framework} python resume ${framework} 3 ${test_python}
      ${CMAKE_CURRENT_SOURCE_DIR}/v1/auto_trainer.py ${framework})
  endforeach()
endif()

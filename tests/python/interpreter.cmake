# Sets test_python, the program that tests of the extension run.

set(test_python ${PROJECT_SOURCE_DIR}/.deps/torch/bin/python)
if(NOT REGROUP_SANITIZE OR NOT TARGET regroup_python)
  return()
endif()

# ASan must come before all else in the interpreter, and find the C++ library there already.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so
  OUTPUT_VARIABLE asan_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
set(cxx_runtime ${PROJECT_SOURCE_DIR}/.deps/torch/lib/libstdc++.so.6)
if(NOT EXISTS ${cxx_runtime})
  set(cxx_runtime libstdc++.so.6)
endif()

# The interpreter frees little at its exit, so leaks go unchecked.
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/tests/bin/python CONTENT "#!/bin/sh
export LD_PRELOAD='${asan_runtime}:${cxx_runtime}' PYTHONMALLOC=malloc LSAN_OPTIONS=detect_leaks=0
exec '${test_python}' \"$@\"
" FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
set(test_python ${PROJECT_BINARY_DIR}/tests/bin/python)

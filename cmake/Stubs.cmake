# Generates the Python extension's type stubs. python/CMakeLists.txt runs it as a script:
#
#   cmake -DPYTHON=... -DBUILD=build/python -DSOURCE=python [-DCHECK=ON] -P cmake/Stubs.cmake
#
# It rewrites SOURCE/regroup/_core.pyi. With CHECK it changes nothing, and fails if that file is stale.

set(fresh ${BUILD}/generated_core.pyi)
set(checked_in ${SOURCE}/regroup/_core.pyi)

execute_process(
  COMMAND ${PYTHON} -B -m nanobind.stubgen --quiet --include-private --import ${BUILD}
          --module regroup._core --pattern-file ${SOURCE}/src/stub_patterns.txt --output-file ${fresh}
  COMMAND_ERROR_IS_FATAL ANY)

file(READ ${fresh} stubs)
# nanobind leaves out this type's parameter, which `mypy --strict` demands.
string(REPLACE "os.PathLike" "os.PathLike[str]" stubs "${stubs}")
file(WRITE ${fresh} "\
# Generated from python/src. Do not edit: run `cmake --build build --target python_stubs`.
# ruff: noqa
# fmt: off
${stubs}")

if(NOT CHECK)
  file(COPY_FILE ${fresh} ${checked_in} ONLY_IF_DIFFERENT)
  return()
endif()
execute_process(COMMAND diff -u ${checked_in} ${fresh} RESULT_VARIABLE differs)
if(differs)
  message(FATAL_ERROR "${checked_in} is stale. Build the target python_stubs, and commit the result.")
endif()

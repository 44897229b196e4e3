# How this project declares its targets.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Each target is compiled as one unit, also inside a user's project. That is quicker, and it is the
# configuration that CI tests.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

function(regroup_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_features(${target} PUBLIC cxx_std_20)
  # Exact mode needs a loop's vector body and its scalar tail to round alike, so the compiler must
  # not fuse multiplications and additions on its own.
  target_compile_options(${target} PRIVATE
    -ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers
    $<$<BOOL:${REGROUP_WERROR}>:-Werror>)
  if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # A unity build includes source files, which GCC then takes for headers and warns about.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
  endif()
  if(REGROUP_SANITIZE)
    # The check of virtual tables needs a pipe, and so fails the tests that run out of descriptors.
    target_compile_options(${target} PRIVATE -fsanitize=${REGROUP_SANITIZE}
      -fno-sanitize=vptr -fno-sanitize-recover=all -fno-omit-frame-pointer)
    if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 11)
      # GCC warns that TSan ignores fences, Asio's too. Regroup's own fences order memory that is
      # shared between processes, which TSan does not see anyway.
      target_compile_options(${target} PRIVATE -Wno-tsan)
    endif()
    target_link_options(${target} PUBLIC -fsanitize=${REGROUP_SANITIZE})
  endif()
endfunction()

# regroup_library(NAME SOURCES ... LINKS ...) makes regroup_NAME from one folder. A header is
# included by its path from the top of the repository.
function(regroup_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  add_library(regroup_${name} STATIC ${ARG_SOURCES})
  target_include_directories(regroup_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(regroup_${name} PUBLIC ${ARG_LINKS})
  regroup_configure(regroup_${name})
endfunction()

# regroup_program(NAME SOURCES ... LINKS ...) makes bin/NAME.
function(regroup_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LINKS})
  regroup_configure(${name})
endfunction()

# regroup_test(NAME LABEL unit|sim|chaos SOURCES ... LINKS ...) makes tests/bin/NAME, with one
# CTest entry for each test in it.
function(regroup_test name)
  cmake_parse_arguments(ARG "" "LABEL" "SOURCES;LINKS" ${ARGN})
  regroup_program(${name} SOURCES ${ARG_SOURCES} LINKS ${ARG_LINKS} GTest::gmock GTest::gtest_main)
  # Tests build in half the time unoptimised. The libraries that they test are still optimised.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES LABELS ${ARG_LABEL} TIMEOUT 180)
endfunction()

add_library(simulator OBJECT checker.cpp main.cpp process.cpp scenario.cpp trainer.cpp world.cpp)
target_link_libraries(simulator PUBLIC regroup_protocol)
target_compile_options(simulator PRIVATE -O1)
regroup_configure(simulator)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
regroup_program(regroup-sim LINKS simulator)
add_test(NAME Simulation.TwoThousandSeeds COMMAND regroup-sim 1 2000)
set_tests_properties(Simulation.TwoThousandSeeds PROPERTIES LABELS sim TIMEOUT 300)

# `cmake --build build --target planted-bugs` shows that each bug of bugs.cmake is found. The faulty
# copy of a file takes the place of the library's own at link time.
include(bugs.cmake)
set(protocol ${PROJECT_SOURCE_DIR}/recovery/protocol)
get_target_property(protocol_sources regroup_protocol SOURCES)
list(TRANSFORM protocol_sources PREPEND ${protocol}/)
add_library(protocol_by_file STATIC EXCLUDE_FROM_ALL ${protocol_sources})
target_link_libraries(protocol_by_file PRIVATE regroup_protocol)
regroup_configure(protocol_by_file)
set_target_properties(protocol_by_file PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
foreach(bug IN LISTS bugs)
  add_custom_command(OUTPUT ${bug}.cpp DEPENDS ${protocol}/${${bug}_file} bugs.cmake VERBATIM
    COMMAND ${CMAKE_COMMAND} -D BUG=${bug} -D FROM=${protocol}/${${bug}_file} -D TO=${bug}.cpp
            -P ${CMAKE_CURRENT_SOURCE_DIR}/plant.cmake)
  regroup_program(sim-${bug} SOURCES ${CMAKE_CURRENT_BINARY_DIR}/${bug}.cpp
    LINKS protocol_by_file simulator)
  set_target_properties(sim-${bug} PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(sim-${bug} PRIVATE -O0)
  list(APPEND planted $<TARGET_FILE:sim-${bug}>)
endforeach()
add_custom_target(planted-bugs USES_TERMINAL
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/hunt ${planted})

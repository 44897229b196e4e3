add_library(collective_trials OBJECT settings.cpp trial.cpp)
target_link_libraries(collective_trials PUBLIC regroup_collective)
regroup_configure(collective_trials)

regroup_program(collective_victim SOURCES victim.cpp LINKS collective_trials)
set_target_properties(collective_victim PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

regroup_test(collective_test LABEL unit
  SOURCES cluster.cpp comm_context_test.cpp group_test.cpp operations_test.cpp process_test.cpp
          hierarchical_test.cpp routes_test.cpp
  LINKS collective_trials ${CMAKE_DL_LIBS})
target_compile_definitions(collective_test PRIVATE
  COLLECTIVE_VICTIM="$<TARGET_FILE:collective_victim>")
add_dependencies(collective_test collective_victim)

regroup_test(control_test LABEL unit SOURCES control_test.cpp mutation_test.cpp
  LINKS regroup_control regroup_weight_sync)

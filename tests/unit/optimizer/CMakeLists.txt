regroup_test(optimizer_test LABEL unit
  SOURCES interface_test.cpp model.cpp reducer_test.cpp training_test.cpp
  LINKS regroup_optimizer)

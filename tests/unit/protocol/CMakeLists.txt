regroup_test(protocol_test LABEL unit SOURCES blame_test.cpp coordinator_test.cpp member_test.cpp
             planner_test.cpp LINKS regroup_protocol)

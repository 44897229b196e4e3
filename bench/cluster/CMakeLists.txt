regroup_program(regroup-bench-vote SOURCES vote.cpp LINKS regroup)
regroup_program(regroup-bench-coordinator SOURCES coordinator.cpp LINKS regroup_control)

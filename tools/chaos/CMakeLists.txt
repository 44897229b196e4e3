# The parts of `regroup chaos` that do no I/O. They are a library so that tests can link them.
regroup_library(chaos SOURCES fault_budget.cpp schedule.cpp LINKS regroup_failpoint regroup_health regroup_protocol)

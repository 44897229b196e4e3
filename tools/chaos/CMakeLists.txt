# What has no I/O, for the unit tests to link.
regroup_library(chaos SOURCES fault_budget.cpp schedule.cpp LINKS regroup_failpoint regroup_health regroup_protocol)

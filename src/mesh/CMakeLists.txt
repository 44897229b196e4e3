regroup_library(mesh SOURCES group_rule.cpp mesh.cpp LINKS regroup_base)

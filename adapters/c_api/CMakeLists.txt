regroup_library(c_api SOURCES job.cpp operations.cpp status.cpp LINKS regroup_job)

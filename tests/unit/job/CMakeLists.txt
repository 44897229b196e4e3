regroup_test(job_test LABEL unit SOURCES job_test.cpp state_test.cpp LINKS regroup_job)

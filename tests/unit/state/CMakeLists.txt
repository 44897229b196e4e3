regroup_test(repair_test LABEL unit SOURCES damage_test.cpp LINKS regroup_job)

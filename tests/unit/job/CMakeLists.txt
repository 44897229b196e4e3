regroup_test(job_test LABEL unit
  SOURCES arithmetic_test.cpp job_test.cpp judgement_test.cpp state_test.cpp LINKS regroup_job)

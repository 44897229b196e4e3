regroup_library(job
  SOURCES between_calls.cpp copy_checker.cpp damage.cpp declare.cpp drive.cpp emergency_save.cpp
          examiner.cpp exits.cpp job.cpp join.cpp leave_signals.cpp long_phases.cpp pacer.cpp
          recover.cpp rescue.cpp start.cpp transact.cpp
  LINKS regroup_control regroup_repair)

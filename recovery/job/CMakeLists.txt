regroup_library(job
  SOURCES between_calls.cpp copy_checker.cpp damage.cpp declare.cpp drive.cpp emergency_save.cpp
          stack_dumper.cpp exits.cpp job.cpp join.cpp leave_signals.cpp long_phases.cpp step_timer.cpp
          recover.cpp rescue.cpp start.cpp transact.cpp
  LINKS regroup_control regroup_state)

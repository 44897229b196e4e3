regroup_library(job
  SOURCES checkpoint_saver.cpp copy_checker.cpp declarations.cpp exit_handler.cpp failpoints.cpp
          device_recovery.cpp
          job.cpp job_impl.cpp leave_signals.cpp long_phases.cpp recovery_runner.cpp runtime.cpp
          save_watchdog.cpp session.cpp snapshotter.cpp
          stack_dumper.cpp state_loader.cpp step_timer.cpp
          termination.cpp transaction_runner.cpp write_tracker.cpp
          alarm_judge.cpp audit_judge.cpp auditor.cpp verdicts.cpp digests.cpp
          judgement.cpp replica_ring.cpp step_ledger.cpp weight_watch.cpp
  LINKS regroup_control regroup_state)

regroup_library(protocol
  SOURCES abridge.cpp declaration.cpp delta.cpp placement.cpp policy.cpp store.cpp view.cpp
          coordinator/admissions.cpp coordinator/coordinator.cpp coordinator/failure_detector.cpp
          coordinator/evictor.cpp coordinator/full_restarts.cpp coordinator/phase_tracker.cpp
          coordinator/hang_detector.cpp coordinator/link_checker.cpp coordinator/membership.cpp
          coordinator/operator_requests.cpp coordinator/role.cpp coordinator/status_reporter.cpp
          coordinator/stop_rules.cpp coordinator/stragglers.cpp coordinator/failover.cpp
          coordinator/report_collector.cpp
          coordinator/store_server.cpp coordinator/view_chooser.cpp coordinator/wait_graph.cpp
          member/follower.cpp member/member.cpp
          planner/host_loss_risk.cpp planner/inventory.cpp planner/planner.cpp
          planner/rank_assignment.cpp
  LINKS regroup_base regroup_mesh regroup_trace)

regroup_library(protocol
  SOURCES abridge.cpp coordinator/attend.cpp coordinator/blame.cpp coordinator/convene.cpp coordinator/coordinator.cpp coordinator/decide.cpp declaration.cpp
          delta.cpp planner/host_loss_risk.cpp member/follower.cpp planner/inventory.cpp coordinator/last_copies.cpp coordinator/links.cpp member/member.cpp
          coordinator/membership.cpp placement.cpp policy.cpp planner/planner.cpp planner/rank_assignment.cpp coordinator/status.cpp coordinator/stragglers.cpp
          coordinator/takeover.cpp view.cpp coordinator/wait_graph.cpp
  LINKS regroup_base regroup_mesh regroup_trace)

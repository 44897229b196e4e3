regroup_library(protocol
  SOURCES abridge.cpp attend.cpp blame.cpp convene.cpp coordinator.cpp decide.cpp declaration.cpp
          delta.cpp exposure.cpp follower.cpp inventory.cpp last_copies.cpp links.cpp member.cpp
          membership.cpp placement.cpp planner.cpp seating.cpp status.cpp stragglers.cpp
          takeover.cpp view.cpp wait_graph.cpp
  LINKS regroup_base regroup_mesh regroup_trace)

regroup_library(collective
  SOURCES auditor.cpp batch.cpp device_engine.cpp device_group.cpp device_launch.cpp
          engine.cpp exchange.cpp gate.cpp group.cpp group_state.cpp launch_log.cpp
          schedule.cpp relay.cpp signature.cpp stream.cpp topology.cpp tree.cpp validate.cpp
  LINKS regroup_base regroup_device regroup_kernels regroup_mesh regroup_trace regroup_transport)

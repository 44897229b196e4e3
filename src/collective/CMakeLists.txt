regroup_library(collective
  SOURCES nccl/mismatch_checker.cpp batch.cpp nccl/device_engine.cpp nccl/device_group.cpp nccl/device_launcher.cpp
          host/engine.cpp host/exchange.cpp comm_context.cpp group.cpp group_state.cpp nccl/launch_log.cpp
          host/schedule.cpp host/hierarchical.cpp signature.cpp host/task_queue.cpp host/topology.cpp host/tree.cpp validate.cpp
  LINKS regroup_base regroup_device regroup_kernels regroup_mesh regroup_trace regroup_transport)

regroup_library(optimizer
  SOURCES registry.cpp gradients.cpp layout.cpp partition.cpp publisher.cpp replica_optimizer.cpp
          runs.cpp settings.cpp
  LINKS regroup_job regroup_kernels)

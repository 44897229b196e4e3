regroup_library(optimizer
  SOURCES adamw.cpp gradient_reducer.cpp gradient_sums.cpp parameter_exchange.cpp parameter_layout.cpp
          parameter_set.cpp replica_optimizer.cpp runs.cpp settings.cpp
  LINKS regroup_job regroup_kernels)

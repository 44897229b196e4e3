regroup_program(regroup-sync-bench SOURCES main.cpp LINKS regroup_weight_sync)
target_include_directories(regroup-sync-bench PRIVATE ${PROJECT_SOURCE_DIR}/examples)

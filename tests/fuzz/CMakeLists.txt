# scripts/fuzz builds the fuzzers, with Clang. This target gives clang-tidy their flags.
add_library(fuzzers OBJECT EXCLUDE_FROM_ALL
  parser_fuzzer.cpp stored_parsers.cpp system_parsers.cpp text_parsers.cpp wire_fuzzer.cpp)
target_link_libraries(fuzzers PRIVATE regroup_checkpoint regroup_control regroup_weight_sync)
regroup_configure(fuzzers)
set_target_properties(fuzzers PROPERTIES UNITY_BUILD OFF)

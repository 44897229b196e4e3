regroup_test(base_test LABEL unit SOURCES base_test.cpp codec_test.cpp options_test.cpp
  LINKS regroup_base)

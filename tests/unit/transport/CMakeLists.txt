regroup_test(transport_test LABEL unit SOURCES network_test.cpp LINKS regroup_transport)

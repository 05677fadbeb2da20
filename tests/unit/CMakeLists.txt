# Tests of one class or file each. The folders are those of the code.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(cuev-unit-tests ${sources})
target_link_libraries(cuev-unit-tests PRIVATE cuev_client cuev_daemon cuev_harness)
add_dependencies(cuev-unit-tests cuevd cuev_simulated_driver)
cuev_register_gtest(cuev-unit-tests)

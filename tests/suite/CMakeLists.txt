# Tests of the public API, with real processes. The folders are those of client/, and the daemon and the tools.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX /runtime_test.cpp$)
add_executable(cuev-tests ${sources})
target_link_libraries(cuev-tests PRIVATE cuev::cuev cuev_daemon cuev_harness)
add_dependencies(cuev-tests cuevctl cuev-example-asio cuev-ipc-demo cuev_profiler cuev_simulated_driver)

if(CUDAToolkit_FOUND)
  target_sources(cuev-tests PRIVATE runtime/runtime_test.cpp)
  target_link_libraries(cuev-tests PRIVATE CUDA::cudart_static)
  add_dependencies(cuev-tests cuev-example-hand-off)
else()
  add_test(NAME gpu.RuntimeTest COMMAND sh -c "echo 'skipped: there is no CUDA toolkit'; exit 77")
  set_tests_properties(gpu.RuntimeTest PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)
endif()

cuev_register_gtest(cuev-tests)

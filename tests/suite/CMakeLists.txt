# Tests of the public API, with real processes. The folders are those of client/, and the daemon and the tools.
add_executable(cuev-tests)
target_link_libraries(cuev-tests PRIVATE cuev::cuev cuev_daemon cuev_harness)
add_dependencies(cuev-tests cuevctl cuev-example-asio cuev-ipc-demo cuev_profiler cuev_simulated_driver)

set_target_properties(cuev-tests PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(folder buffer channel connection daemon event local loop tools)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  target_sources(cuev-tests PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()

if(CUDAToolkit_FOUND)
  target_sources(cuev-tests PRIVATE runtime/runtime_test.cpp)
  target_link_libraries(cuev-tests PRIVATE CUDA::cudart_static)
  add_dependencies(cuev-tests cuev-example-hand-off)
else()
  add_test(NAME gpu.RuntimeTest COMMAND sh -c "echo 'skipped: there is no CUDA toolkit'; exit 77")
  set_tests_properties(gpu.RuntimeTest PROPERTIES LABELS gpu SKIP_RETURN_CODE 77)
endif()

cuev_register_gtest(cuev-tests)

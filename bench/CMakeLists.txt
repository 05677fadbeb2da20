find_package(benchmark 1.7 CONFIG QUIET)
if(NOT benchmark_FOUND)
  message(STATUS "cuev-bench is not built: it needs Google Benchmark 1.7 or later (libbenchmark-dev)")
  return()
endif()

add_executable(cuev-bench
  channel_rate.cpp daemon_costs.cpp event_loops.cpp local_costs.cpp main.cpp measure.cpp observation.cpp
  oversubscription.cpp python_scripts.cpp round_trips.cpp rows.cpp table_reporter.cpp transports.cpp waits.cpp)
target_link_libraries(cuev-bench PRIVATE cuev::cuev cuev_driver benchmark::benchmark)
add_dependencies(cuev-bench cuevctl)

if(CUEV_CARGO)
  add_custom_target(cuev_rust_ends
    COMMAND ${CUEV_CARGO} build ${CUEV_CARGO_FLAGS} --release --example bench_ends
    COMMAND ${CMAKE_COMMAND} -E copy_if_different
      ${PROJECT_BINARY_DIR}/rust/release/examples/libbench_ends.so ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_dependencies(cuev_rust_ends cuev)
  add_dependencies(cuev-bench cuev_rust_ends)
endif()

if(CUEV_BUILD_PYTHON)
  add_dependencies(cuev-bench _native)
  target_compile_definitions(cuev-bench PRIVATE CUEV_PYTHON="${Python_EXECUTABLE}"
    CUEV_PYTHON_PATH="${PROJECT_BINARY_DIR}/python" CUEV_SCRIPTS="${CMAKE_CURRENT_SOURCE_DIR}")
endif()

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

if(CUEV_BUILD_PYTHON)
  add_dependencies(cuev-bench _native)
  target_compile_definitions(cuev-bench PRIVATE CUEV_PYTHON="${Python_EXECUTABLE}"
    CUEV_PYTHON_PATH="${PROJECT_BINARY_DIR}/python" CUEV_SCRIPTS="${CMAKE_CURRENT_SOURCE_DIR}")
endif()

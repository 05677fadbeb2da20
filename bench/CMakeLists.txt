find_package(benchmark 1.7 CONFIG QUIET)
if(NOT benchmark_FOUND)
  message(STATUS "cuev-bench is not built: it needs Google Benchmark 1.7 or later (libbenchmark-dev)")
  return()
endif()

add_executable(cuev-bench
  daemon_costs.cpp links.cpp main.cpp measure.cpp round_trips.cpp rows.cpp table_reporter.cpp waits.cpp)
target_link_libraries(cuev-bench PRIVATE cuev::cuev cuev_driver benchmark::benchmark)

# Any compiler checks the source. Only clang has libFuzzer to run it with.
add_library(cuev_fuzz_target OBJECT messages.cpp)
target_link_libraries(cuev_fuzz_target PUBLIC cuev_daemon)
if(NOT CUEV_FUZZ)
  return()
endif()

# Only the code under test guides the fuzzer. Measuring coverage elsewhere would just slow it down.
foreach(target cuev_proto cuev_daemon)
  target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()

add_executable(cuev-fuzz-messages)
target_link_libraries(cuev-fuzz-messages PRIVATE cuev_fuzz_target)
# libFuzzer puts libstdc++ before a shared ASan runtime, which refuses that.
target_link_options(cuev-fuzz-messages PRIVATE -fsanitize=fuzzer -static-libsan)

# With the seeds named as files, it writes no corpus.
add_test(NAME host.Fuzz.Messages COMMAND cuev-fuzz-messages -seed=1 -runs=15000
  -dict=${CMAKE_CURRENT_SOURCE_DIR}/messages.dict
  -seed_inputs=${CMAKE_CURRENT_SOURCE_DIR}/seeds/events,${CMAKE_CURRENT_SOURCE_DIR}/seeds/channel)
set_tests_properties(host.Fuzz.Messages PROPERTIES LABELS host TIMEOUT 600)

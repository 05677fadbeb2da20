include(GoogleTest)

add_library(cuev_simulated_driver SHARED
  sim/contexts.cpp sim/entry.cpp sim/events.cpp sim/memory.cpp sim/places.cpp sim/streams.cpp)
set_target_properties(cuev_simulated_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/sim)
target_link_libraries(cuev_simulated_driver PRIVATE cuev_driver)

add_library(cuev_profiler MODULE harness/profiler.cpp)
set_target_properties(cuev_profiler PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_include_directories(cuev_profiler SYSTEM PRIVATE ${CUEV_NVTX_INCLUDE_DIR})

# The harness calls the public API, which the suite takes from libcuev and the unit tests from its objects.
add_library(cuev_harness OBJECT
  harness/allocations.cpp harness/daemon.cpp harness/detached.cpp harness/main.cpp harness/processes.cpp
  harness/test_stream.cpp)
target_link_libraries(cuev_harness PUBLIC cuev_driver cuev_proto GTest::gmock GTest::gtest)
# Tests spend their time waiting, and optimizing them takes long. GoogleTest's macros hold an else of their own.
target_compile_options(cuev_harness PUBLIC -O0 -Wno-dangling-else)

# A fixture that needs a driver fails under the host label, so a name that these miss cannot pass for a skip.
set(needs_gpu "Runtime*:Gpu*")
set(needs_driver "*/Counter:*/Ipc:Cuda*")
set(needs_simulator "Simulated*")
set(use_simulator LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/sim)

function(cuev_register_label target label filter)
  gtest_discover_tests(${target} TEST_PREFIX ${label}. TEST_FILTER ${filter} NO_PRETTY_VALUES
    DISCOVERY_TIMEOUT 60 PROPERTIES LABELS ${label} ${ARGN})
endfunction()

function(cuev_register_gtest target)
  cuev_register_label(${target} host "-${needs_driver}:${needs_simulator}:${needs_gpu}" ENVIRONMENT CUEV_TEST_LABEL=host)
  cuev_register_label(${target} sim "${needs_driver}:${needs_simulator}"
    ENVIRONMENT ${use_simulator} ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
  cuev_register_label(${target} gpu "${needs_driver}:${needs_gpu}")
endfunction()

find_package(CUDAToolkit 12 QUIET)
add_subdirectory(../examples examples)
add_subdirectory(suite)
add_subdirectory(unit)
add_subdirectory(chaos)
add_subdirectory(fuzz)
add_subdirectory(model)

function(cuev_register_pytest name markers folder)
  string(REGEX MATCH "^[a-z]+" label ${name})
  add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -m ${markers} ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  set(paths ${PROJECT_BINARY_DIR}/python:$ENV{PYTHONPATH})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 1800 COST 1000 SKIP_RETURN_CODE 77
    ENVIRONMENT "PYTHONPATH=${paths};PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/bytecode;PYTHONDONTWRITEBYTECODE=;${ARGN}"
    ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin)
  if(CUEV_ASAN_RUNTIME)
    # Python's own allocator would hide the misuse of its objects, and it frees too little at exit to check for leaks.
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT_MODIFICATION
      LD_PRELOAD=set:${CUEV_ASAN_RUNTIME} PYTHONMALLOC=set:malloc ASAN_OPTIONS=string_append::detect_leaks=0)
  endif()
endfunction()
if(CUEV_BUILD_PYTHON)
  cuev_register_pytest(host.Python "not (cuda or simulated or frameworks)" python)
  cuev_register_pytest(sim.Python "cuda or simulated" python ${use_simulator} CUDA_VISIBLE_DEVICES=0,1)
  cuev_register_pytest(gpu.Python "cuda or frameworks" python)
  cuev_register_pytest(host.Loader "not frameworks" python/loader)
  cuev_register_pytest(gpu.Loader frameworks python/loader)
endif()

# The crate's tests that need a driver are marked as ignored. Its consumer is in Python.
function(cuev_register_cargo label choice)
  if(CUEV_CARGO AND CUEV_BUILD_PYTHON)
    add_test(NAME ${label}.Rust.Crate COMMAND ${CUEV_CARGO} test ${CUEV_CARGO_FLAGS} ${choice})
  else()
    add_test(NAME ${label}.Rust.Crate COMMAND sh -c "echo 'skipped: it needs cargo, Python and no sanitizer'; exit 77")
  endif()
  set_tests_properties(${label}.Rust.Crate PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 RESOURCE_LOCK cargo TIMEOUT 600
    ENVIRONMENT "PYTHON=${Python_EXECUTABLE};PYTHONPATH=${PROJECT_BINARY_DIR}/python;PYTHONDONTWRITEBYTECODE=1;${ARGN}"
    ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin)
endfunction()
cuev_register_cargo(host "")
cuev_register_cargo(sim "--tests;--;--ignored" ${use_simulator} CUDA_VISIBLE_DEVICES=0,1)
cuev_register_cargo(gpu "--tests;--;--ignored")

foreach(part library c units manual deb)
  add_test(NAME host.Install.${part} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install/check.sh
    ${part} ${PROJECT_BINARY_DIR} ${CMAKE_COMMAND} ${CMAKE_CXX_COMPILER})
  set_tests_properties(host.Install.${part} PROPERTIES
    LABELS host SKIP_RETURN_CODE 77 RESOURCE_LOCK install TIMEOUT 300)
endforeach()

if(TARGET cuev-bench)
  add_test(NAME sim.Bench.EveryRowRuns COMMAND cuev-bench --quick --json)
  set_tests_properties(sim.Bench.EveryRowRuns PROPERTIES
    LABELS sim ENVIRONMENT ${use_simulator} ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset: TIMEOUT 300)
endif()

cmake_minimum_required(VERSION 3.22)
project(cuev VERSION 0.1.0 LANGUAGES CXX
  DESCRIPTION "Makes GPU work in one process wait for work in another")

option(CUEV_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(CUEV_BUILD_BENCH "Build cuev-bench, if Google Benchmark is installed" ${PROJECT_IS_TOP_LEVEL})
option(CUEV_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion $<$<BOOL:${CUEV_WERROR}>:-Werror>)
add_link_options(LINKER:--as-needed)

# The library finds cuevd by the path from one installed folder to the other, so the build tree mirrors them.
include(GNUInstallDirs)
file(RELATIVE_PATH CUEV_BINDIR_FROM_LIBDIR ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
file(RELATIVE_PATH CUEV_LIBDIR_FROM_BINDIR ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
cmake_path(SET CMAKE_LIBRARY_OUTPUT_DIRECTORY NORMALIZE ${PROJECT_BINARY_DIR}/bin/${CUEV_LIBDIR_FROM_BINDIR})
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/${CUEV_LIBDIR_FROM_BINDIR}")

include(cmake/Dependencies.cmake)

add_subdirectory(support)
add_subdirectory(driver)
add_subdirectory(proto)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(tools/demo)
if(CUEV_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(CUEV_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/Install.cmake)

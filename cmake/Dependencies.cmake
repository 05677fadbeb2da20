# Everything here is used header-only, so that the installed files need only the C and C++ runtimes.
# All that is missing is reported at once, by the names of its packages in Debian and in conda-forge.

set(cuev_missing "")
set(cuev_missing_in_conda "")
# After the system's own, which its compiler is known to suit.
list(APPEND CMAKE_SYSTEM_PREFIX_PATH $ENV{CONDA_PREFIX})

macro(cuev_find package debian_name conda_name)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND cuev_missing ${debian_name})
    list(APPEND cuev_missing_in_conda ${conda_name})
  endif()
endmacro()

find_package(Threads REQUIRED)
# By its header, since conda's package and an unpacked archive have no CMake files.
find_path(CUEV_BOOST_INCLUDE_DIR boost/interprocess/mapped_region.hpp HINTS ${Boost_ROOT} ${BOOST_ROOT} ENV BOOST_ROOT
  PATH_SUFFIXES include DOC "The folder that holds boost/, of Boost 1.74 or later")
if(CUEV_BOOST_INCLUDE_DIR)
  file(STRINGS ${CUEV_BOOST_INCLUDE_DIR}/boost/version.hpp boost_version REGEX "^#define BOOST_VERSION ")
  string(REGEX MATCH "[0-9]+" boost_version ${boost_version})
endif()
if(NOT boost_version GREATER_EQUAL 107400)
  unset(CUEV_BOOST_INCLUDE_DIR CACHE)
  list(APPEND cuev_missing libboost-dev)
  list(APPEND cuev_missing_in_conda libboost-headers)
elseif(NOT TARGET Boost::headers)
  add_library(Boost::headers INTERFACE IMPORTED)
  target_include_directories(Boost::headers INTERFACE ${CUEV_BOOST_INCLUDE_DIR})
endif()
cuev_find(nlohmann_json nlohmann-json3-dev nlohmann_json 3.10 CONFIG)
cuev_find(CLI11 libcli11-dev cli11 2.1 CONFIG)
cuev_find(fmt libfmt-dev fmt 8 CONFIG)
cuev_find(spdlog libspdlog-dev spdlog 1.9 CONFIG)
if(CUEV_BUILD_TESTS)
  cuev_find(GTest "libgtest-dev;libgmock-dev" "gtest;gmock" CONFIG)
endif()
if(CUEV_BUILD_PYTHON)
  cuev_find(Python python3-dev python 3.10 COMPONENTS Interpreter Development.Module)
endif()
if(cuev_missing)
  list(JOIN cuev_missing " " cuev_missing)
  list(JOIN cuev_missing_in_conda " " cuev_missing_in_conda)
  message(FATAL_ERROR "cuev needs packages that are not installed. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install ${cuev_missing}\n"
    "With no root, run this in an active conda environment:\n"
    "  conda install -c conda-forge ${cuev_missing_in_conda}\n")
endif()

if(CUEV_BUILD_PYTHON)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET HINTS ${nanobind_folder})
  if(NOT nanobind_FOUND)
    message(FATAL_ERROR "cuev's Python package needs nanobind. Run: pip install nanobind")
  endif()
endif()

# The second suffix is where NVIDIA's wheel puts them, which pip installs for the build.
find_path(CUEV_CUDA_INCLUDE_DIR cudaTypedefs.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES include nvidia/cu13/include
  DOC "The folder with cuda.h and cudaTypedefs.h, of CUDA 12.0 or later")
if(NOT CUEV_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "cuev needs the headers of CUDA 12.0 or later. Set CUDA_HOME to a toolkit, run ./dev build, "
    "or before building with pip, run: pip install nvidia-cuda-runtime")
endif()
find_path(CUEV_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUEV_CUDA_INCLUDE_DIR}
  PATH_SUFFIXES include nvidia/cu13/include DOC "The folder that holds nvtx3/")
if(NOT CUEV_NVTX_INCLUDE_DIR)
  message(FATAL_ERROR "cuev needs NVTX's headers, which come with the CUDA toolkit. Run ./dev build, or before "
    "building with pip, run: pip install nvidia-nvtx")
endif()

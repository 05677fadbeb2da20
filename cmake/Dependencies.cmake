# Everything here is used header-only, so that the installed files need only the C and C++ runtimes.
# All that is missing is reported at once, by the name of its Debian package.

set(cuev_missing "")

macro(cuev_find package debian_name)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND cuev_missing ${debian_name})
  endif()
endmacro()

find_package(Threads REQUIRED)
cuev_find(Boost libboost-dev 1.74 CONFIG)
cuev_find(nlohmann_json nlohmann-json3-dev 3.10 CONFIG)
cuev_find(CLI11 libcli11-dev 2.1 CONFIG)
cuev_find(fmt libfmt-dev 8 CONFIG)
cuev_find(spdlog libspdlog-dev 1.9 CONFIG)
if(CUEV_BUILD_TESTS)
  cuev_find(GTest "libgtest-dev;libgmock-dev" CONFIG)
endif()
if(CUEV_BUILD_PYTHON)
  cuev_find(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module)
endif()
if(cuev_missing)
  list(JOIN cuev_missing " " cuev_missing)
  message(FATAL_ERROR "cuev needs packages that are not installed. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install ${cuev_missing}\n")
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

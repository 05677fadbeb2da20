# Everything here is used header-only, so that the installed files need only the C and C++ runtimes.

macro(cuev_find package debian_name)
  find_package(${package} ${ARGN} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR "cuev needs ${package}. Install ${debian_name}, or run ./dev build.")
  endif()
endmacro()

find_package(Threads REQUIRED)
cuev_find(Boost libboost-dev 1.74)
cuev_find(nlohmann_json nlohmann-json3-dev 3.10)
cuev_find(CLI11 libcli11-dev 2.1)
cuev_find(spdlog libspdlog-dev 1.9)

find_path(CUEV_CUDA_INCLUDE_DIR cudaTypedefs.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES include
  DOC "The folder with cuda.h and cudaTypedefs.h, of CUDA 12.0 or later")
if(NOT CUEV_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "cuev needs the headers of CUDA 12.0 or later. Set CUDA_HOME, or run ./dev build.")
endif()

# The unit tests link these objects, since the library exports only its public API.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(cuev_client OBJECT ${sources})
target_compile_definitions(cuev_client PRIVATE CUEV_BINDIR_FROM_LIBDIR="${CUEV_BINDIR_FROM_LIBDIR}")
target_compile_options(cuev_client PRIVATE ${CUEV_INLINE_FULLY})
target_include_directories(cuev_client SYSTEM PRIVATE ${CUEV_NVTX_INCLUDE_DIR})
target_link_libraries(cuev_client PUBLIC cuev_driver cuev_proto)

add_library(cuev SHARED)
add_library(cuev::cuev ALIAS cuev)
set_target_properties(cuev PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(cuev PUBLIC cxx_std_20)
target_include_directories(cuev PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(cuev PRIVATE cuev_client)
# nodelete: its threads and its fork and exit handlers outlive any dlclose.
target_link_options(cuev PRIVATE LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_dependencies(cuev cuevd)

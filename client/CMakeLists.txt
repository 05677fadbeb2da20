# The unit tests link these objects, since the library exports only its public API.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
file(GLOB c_api CONFIGURE_DEPENDS c/*.cpp)
list(REMOVE_ITEM sources ${c_api})
add_library(cuev_client OBJECT ${sources})
target_compile_definitions(cuev_client PRIVATE CUEV_BINDIR_FROM_LIBDIR="${CUEV_BINDIR_FROM_LIBDIR}")
target_compile_options(cuev_client PRIVATE ${CUEV_INLINE_FULLY})
target_include_directories(cuev_client SYSTEM PRIVATE ${CUEV_NVTX_INCLUDE_DIR})
target_link_libraries(cuev_client PUBLIC cuev_driver cuev_proto)

if(SKBUILD)
  # A wheel may have the C++ runtime inside each file, and an exception must not pass from one copy to another.
  add_library(cuev INTERFACE)
  add_library(cuev::cuev ALIAS cuev)
  target_link_libraries(cuev INTERFACE cuev_client $<TARGET_OBJECTS:cuev_client>)
  return()
endif()

add_library(cuev SHARED ${c_api})
add_library(cuev::cuev ALIAS cuev)
set_target_properties(cuev PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(cuev PUBLIC cxx_std_20)
target_include_directories(cuev PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(cuev PRIVATE cuev_client)
# nodelete: its threads and its fork and exit handlers outlive any dlclose.
target_link_options(cuev PRIVATE LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_dependencies(cuev cuevd)

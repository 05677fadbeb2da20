# nanobind's own sources are not ours to warn about.
get_directory_property(warnings COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN cuev
  native/answer_reader.cpp native/broken_waits.cpp native/buffer.cpp native/channel.cpp native/client.cpp
  native/dlpack.cpp native/errors.cpp native/events.cpp native/gil.cpp native/host_memory.cpp native/module.cpp
  native/queue.cpp native/slots.cpp native/task_queue.cpp native/task_socket.cpp native/thread_probe.cpp
  native/thread_safe_ref.cpp native/upload.cpp native/waits.cpp)
target_compile_options(_native PRIVATE ${warnings} ${CUEV_INLINE_FULLY})
target_link_libraries(_native PRIVATE cuev::cuev cuev_driver)

# With python/ of the build tree on the PYTHONPATH, `import cuev` works in place. Writing the stub needs that too.
set(package ${CMAKE_CURRENT_BINARY_DIR}/cuev)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB_RECURSE old_entries ${package}/*)
foreach(entry IN LISTS old_entries)
  if(IS_SYMLINK ${entry} AND NOT EXISTS ${entry})
    file(REMOVE ${entry})  # its source has gone
  endif()
endforeach()
file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/cuev CONFIGURE_DEPENDS cuev/*.py cuev/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/cuev/${source} ${package}/${source} SYMBOLIC)
endforeach()

if(NOT CUEV_SANITIZE)  # a plain Python cannot import that
  nanobind_add_stub(_native_stub MODULE cuev._native OUTPUT ${package}/_native.pyi
    PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/native/stub_patterns.txt
    DEPENDS _native)
endif()

if(SKBUILD)
  # The module holds the library, and the programs lie beside it.
  target_link_options(_native PRIVATE LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
  set_target_properties(_native cuevd cuevctl cuev-ipc-demo PROPERTIES INSTALL_RPATH "")
  install(TARGETS _native cuevd cuevctl cuev-ipc-demo DESTINATION .)
  install(FILES ${package}/_native.pyi DESTINATION .)
endif()

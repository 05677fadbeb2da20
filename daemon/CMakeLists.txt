add_library(cuev_daemon STATIC
  backing.cpp connection.cpp descriptors.cpp detach.cpp driver_files.cpp exporter.cpp gpu_worker.cpp listener.cpp
  log.cpp registry.cpp registry_channels.cpp registry_inspection.cpp registry_unrecorded.cpp server.cpp service.cpp
  similar_names.cpp survey_draft.cpp systemd.cpp table_owner.cpp unanswered.cpp)
target_link_libraries(cuev_daemon PUBLIC cuev_driver cuev_proto PRIVATE spdlog::spdlog_header_only)
target_compile_definitions(cuev_daemon PRIVATE FMT_HEADER_ONLY)

add_executable(cuevd main.cpp)
target_link_libraries(cuevd PRIVATE cuev_daemon CLI11::CLI11)

add_library(cuev_daemon STATIC
  backing.cpp claim.cpp connection.cpp descriptors.cpp detach.cpp driver_files.cpp exporter.cpp gpu_helper.cpp
  gpu_worker.cpp helper_link.cpp journal.cpp listener.cpp litter.cpp log.cpp registry.cpp registry_channels.cpp
  registry_inspection.cpp registry_journal.cpp registry_unrecorded.cpp server.cpp server_journal.cpp service.cpp
  service_gpus.cpp similar_names.cpp standby.cpp standby_links.cpp snapshot_draft.cpp systemd.cpp table_owner.cpp
  unanswered.cpp)
target_link_libraries(cuev_daemon
  PUBLIC cuev_driver cuev_proto nlohmann_json::nlohmann_json PRIVATE spdlog::spdlog_header_only)

add_executable(cuevd main.cpp)
target_link_libraries(cuevd PRIVATE cuev_daemon CLI11::CLI11)

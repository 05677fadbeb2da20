# A folder includes only the folders before it.
add_library(cuev_daemon STATIC
  base/descriptor_limits.cpp base/detach.cpp base/linkable_memory.cpp base/log_sink.cpp base/systemd.cpp

  socket/acceptor.cpp socket/connection.cpp socket/driver_files.cpp socket/listener.cpp socket/socket_lock.cpp
  socket/stale_files.cpp

  registry/channel_roles.cpp registry/client_store.cpp registry/event_breaks.cpp registry/name_lookup.cpp
  registry/object_resources.cpp registry/object_store.cpp registry/quarantine.cpp registry/queue_store.cpp
  registry/registry.cpp registry/registry_records.cpp registry/similar_names.cpp registry/snapshot_builder.cpp
  registry/table_allocator.cpp registry/token_store.cpp registry/unrecorded_events.cpp

  gpu/gpu_dispatcher.cpp gpu/gpu_exporter.cpp gpu/gpu_helper.cpp gpu/gpu_worker.cpp gpu/helper_link.cpp

  requests/buffer_quota.cpp requests/pending_requests.cpp requests/request_handler.cpp requests/snapshot_writer.cpp

  standby/job_folders.cpp standby/job_store.cpp standby/journal.cpp standby/standby.cpp standby/standby_links.cpp

  server/replicator.cpp server/server.cpp)
target_link_libraries(cuev_daemon
  PUBLIC cuev_driver cuev_proto nlohmann_json::nlohmann_json PRIVATE spdlog::spdlog_header_only)
set_source_files_properties(base/log_sink.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(cuevd main.cpp)
target_link_libraries(cuevd PRIVATE cuev_daemon CLI11::CLI11)

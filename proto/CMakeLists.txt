add_library(cuev_proto STATIC
  domain.cpp event_state.cpp failures.cpp liveness.cpp loans.cpp messages.cpp queue.cpp ring.cpp snapshot.cpp
  socket_path.cpp timeline.cpp wire.cpp)
target_link_libraries(cuev_proto PUBLIC cuev_support PRIVATE nlohmann_json::nlohmann_json)

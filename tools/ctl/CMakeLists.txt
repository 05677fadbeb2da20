add_executable(cuevctl
  actions.cpp daemons.cpp diagnosis.cpp doctor.cpp list.cpp main.cpp metrics.cpp output.cpp self_test.cpp
  snapshot_index.cpp status.cpp timeline_reader.cpp trace.cpp why.cpp)
target_link_libraries(cuevctl PRIVATE cuev::cuev cuev_driver cuev_proto CLI11::CLI11 nlohmann_json::nlohmann_json)

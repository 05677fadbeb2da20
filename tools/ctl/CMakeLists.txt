add_executable(cuevctl
  actions.cpp daemons.cpp diagnosis.cpp doctor.cpp list.cpp main.cpp metrics.cpp output.cpp processes.cpp
  self_test.cpp snapshot_index.cpp status.cpp timeline_reader.cpp trace.cpp why.cpp
  mps/mps_control.cpp mps/mps_probe.cpp
  run/group_listener.cpp run/job_end.cpp run/job_folder.cpp run/job_services.cpp run/run.cpp run/serve_parent.cpp)
target_link_libraries(cuevctl PRIVATE cuev::cuev cuev_driver cuev_proto CLI11::CLI11 nlohmann_json::nlohmann_json)

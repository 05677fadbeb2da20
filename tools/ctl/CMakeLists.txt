add_executable(cuevctl
  actions.cpp daemons.cpp diagnosis.cpp doctor.cpp list.cpp main.cpp manual.cpp metrics.cpp output.cpp processes.cpp
  self_test.cpp snapshot_index.cpp status.cpp timeline_reader.cpp trace.cpp why.cpp
  mps/mps_control.cpp mps/mps_probe.cpp
  run/group_listener.cpp run/job_end.cpp run/job_folder.cpp run/job_services.cpp run/run.cpp run/serve_parent.cpp)
target_link_libraries(cuevctl PRIVATE cuev::cuev cuev_driver cuev_proto CLI11::CLI11 nlohmann_json::nlohmann_json)

if(NOT SKBUILD AND NOT CUEV_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  add_custom_command(TARGET cuevctl POST_BUILD BYPRODUCTS cuevctl.1 cuevctl.bash
    COMMAND cuevctl manual > cuevctl.1 COMMAND cuevctl completion > cuevctl.bash)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/cuevctl.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/cuevctl.bash RENAME cuevctl
    DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endif()

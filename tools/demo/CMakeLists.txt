add_executable(cuev-ipc-demo collector.cpp main.cpp producer.cpp report.cpp sources.cpp transfer.cpp)
target_link_libraries(cuev-ipc-demo PRIVATE cuev::cuev cuev_driver CLI11::CLI11)

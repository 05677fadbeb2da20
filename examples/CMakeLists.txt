add_executable(cuev-example-hand-off hand_off.cpp)
target_link_libraries(cuev-example-hand-off PRIVATE cuev::cuev CUDA::cudart_static)

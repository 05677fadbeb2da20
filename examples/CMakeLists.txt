add_executable(cuev-example-asio asio_consumer.cpp)
target_link_libraries(cuev-example-asio PRIVATE cuev::cuev Boost::headers Threads::Threads)

if(CUDAToolkit_FOUND)
  add_executable(cuev-example-hand-off hand_off.cpp)
  target_link_libraries(cuev-example-hand-off PRIVATE cuev::cuev CUDA::cudart_static)
endif()

add_library(cuev_driver STATIC api.cpp clock_kernel.cpp context.cpp files.cpp gpus.cpp memory.cpp)
target_include_directories(cuev_driver SYSTEM PUBLIC ${CUEV_CUDA_INCLUDE_DIR})
target_link_libraries(cuev_driver PUBLIC cuev_support ${CMAKE_DL_LIBS})

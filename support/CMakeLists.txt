add_library(cuev_support STATIC child_process.cpp format.cpp shared_memory.cpp text.cpp)
target_include_directories(cuev_support PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(cuev_support PUBLIC CUEV_VERSION="${PROJECT_VERSION}")
target_link_libraries(cuev_support PUBLIC Boost::headers fmt::fmt-header-only Threads::Threads)

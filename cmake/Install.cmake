include(CMakePackageConfigHelpers)

install(TARGETS cuev EXPORT cuev)
install(TARGETS cuevd cuevctl cuev-ipc-demo)
install(DIRECTORY include/cuev TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/cuev)
install(EXPORT cuev NAMESPACE cuev:: FILE cuevConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(cuevConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/cuevConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH CUEV_INCLUDEDIR_FROM_LIBDIR ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/cuev.pc.in cuev.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/cuev.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

configure_file(cmake/InstallUnits.cmake.in InstallUnits.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallUnits.cmake)

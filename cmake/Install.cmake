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

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The cuev project" CACHE STRING "The maintainer of the Debian package")
  set(CPACK_PACKAGE_DESCRIPTION "This has libcuev with its headers, the daemon cuevd with its systemd units, and cuevctl.")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_STRIP_FILES ON)
  # Or the units would name cuevd by its path in CPack's own folder.
  set(CPACK_SET_DESTDIR ON)
  set(CPACK_INSTALL_PREFIX /usr)
  include(CPack)
endif()

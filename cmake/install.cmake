include(CMakePackageConfigHelpers)

# Relative first, so that a prefix can move; then the folders of the dependencies that were linked.
set(installed kvpress)
if(KVPRESS_BUILD_PROGRAM)
  list(APPEND installed kvpress_cli)
  install(TARGETS kvpress_cli)
endif()
set_target_properties(${installed} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS kvpress EXPORT kvpress LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY include/kvpress DESTINATION include)
install(DIRECTORY presses DESTINATION include/kvpress)
install(EXPORT kvpress NAMESPACE kvpress:: FILE kvpressTargets.cmake DESTINATION lib/cmake/kvpress)
configure_file(cmake/kvpressConfig.cmake.in kvpressConfig.cmake @ONLY)
# Before 1.0, each minor version may break programs.
write_basic_package_version_file(kvpressConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kvpressConfig.cmake ${PROJECT_BINARY_DIR}/kvpressConfigVersion.cmake
  DESTINATION lib/cmake/kvpress)
install(DIRECTORY docs DESTINATION share/doc/kvpress)
install(FILES README.md CHANGELOG.md environment.yml DESTINATION share/doc/kvpress)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/;/build[^/]*/")
  include(CPack)
endif()

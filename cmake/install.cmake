include(CMakePackageConfigHelpers)

# Installs kvpress::NAME with the public headers of its rooms, as a component of that name.
function(kvpress_install_library name)
  install(TARGETS kvpress_${name} EXPORT ${name} LIBRARY DESTINATION lib COMPONENT ${name} INCLUDES DESTINATION include)
  install(DIRECTORY ${ARGN} DESTINATION include/kvpress COMPONENT ${name})
  install(EXPORT ${name} NAMESPACE kvpress:: FILE ${name}Targets.cmake DESTINATION lib/cmake/kvpress COMPONENT ${name})
endfunction()

set(headers include/kvpress)
set(installed kvpress_kv)
kvpress_install_library(kv ${headers}/core ${headers}/ops ${headers}/cache ${headers}/press ${headers}/session presses)
if(KVPRESS_BUILD_RUNTIME)
  list(APPEND installed kvpress_runtime kvpress_lab)
  kvpress_install_library(runtime ${headers}/text ${headers}/model ${headers}/engine ${headers}/pipeline)
  kvpress_install_library(lab ${headers}/reasoning)
  install(TARGETS kvpress EXPORT lab)
  install(FILES ${headers}/kvpress.hpp DESTINATION include/kvpress COMPONENT lab)
endif()
if(TARGET kvpress_cli)
  list(APPEND installed kvpress_cli)
  install(TARGETS kvpress_cli)
endif()
# Relative first, so that a prefix can move; then the folders of the dependencies that were linked.
set_target_properties(${installed} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON)

configure_file(cmake/kvpressConfig.cmake.in kvpressConfig.cmake @ONLY)
# Before 1.0, each minor version may break programs.
write_basic_package_version_file(kvpressConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kvpressConfig.cmake ${PROJECT_BINARY_DIR}/kvpressConfigVersion.cmake
  DESTINATION lib/cmake/kvpress COMPONENT kv)
install(DIRECTORY docs DESTINATION share/doc/kvpress)
install(FILES README.md CHANGELOG.md environment.yml DESTINATION share/doc/kvpress)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/;/build[^/]*/")
  include(CPack)
endif()

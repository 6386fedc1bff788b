file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM example)
  add_executable(${example} ${source})
  target_link_libraries(${example} PRIVATE kvpress::kvpress)
  # These two lines only save compile time, by sharing the tests' precompiled header.
  kvpress_configure_test(${example})
  target_precompile_headers(${example} REUSE_FROM kvpress_test_support)
  set_target_properties(${example} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_dependencies(cli_tests ${example})  # tests/cli/examples_test.cpp runs them.
endforeach()

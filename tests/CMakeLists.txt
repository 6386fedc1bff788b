find_package(Catch2 3 REQUIRED)

function(kvpress_configure_test target)
  kvpress_configure(${target})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  # Tests spend their time in the library, so optimising them would only slow the build.
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE kvpress::kvpress Catch2::Catch2 kvpress_fmt nlohmann_json::nlohmann_json)
endfunction()

kvpress_sources(support_sources support)
add_library(kvpress_test_support OBJECT ${support_sources})
kvpress_configure_test(kvpress_test_support)
target_precompile_headers(kvpress_test_support PRIVATE
  <ATen/ATen.h> <catch2/catch_all.hpp> <fmt/ranges.h> <nlohmann/json.hpp> <filesystem> <fstream> <random>)
set_source_files_properties(support/files.cpp PROPERTIES COMPILE_DEFINITIONS
  "KVPRESS_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";KVPRESS_BINARY_DIR=\"${PROJECT_BINARY_DIR}\"")

# One program for each folder of tests.
foreach(area core text ops cache press session model pipeline grading data eval reasoning cli)
  kvpress_sources(sources ${area})
  if(NOT sources)
    continue()
  endif()
  add_executable(${area}_tests ${sources})
  kvpress_configure_test(${area}_tests)
  target_link_libraries(${area}_tests PRIVATE kvpress_test_support Catch2::Catch2WithMain)
  target_precompile_headers(${area}_tests REUSE_FROM kvpress_test_support)
  set_target_properties(${area}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${area} COMMAND ${area}_tests)
endforeach()

# These drive the library's own comparison of kernels and twins over all instruction sets.
target_include_directories(ops_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ops_tests PRIVATE hwy::hwy)
add_dependencies(cli_tests kvpress_cli)
add_dependencies(eval_tests kvpress_cli)
add_dependencies(reasoning_tests kvpress_cli)

foreach(way installed fetched)
  add_test(NAME package_${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check ${way} ${PROJECT_BINARY_DIR}
    "${CMAKE_PREFIX_PATH}" ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})
  set_tests_properties(package_${way} PROPERTIES LABELS package)
endforeach()
set_tests_properties(package_fetched PROPERTIES PROCESSORS 2 TIMEOUT 3000)

if(KVPRESS_EMULATOR_TESTS)
  add_subdirectory(cuda_on_host)
  # A CUDA LibTorch has taken the dispatch key that the pretend GPU needs.
  if(NOT TARGET torch_cuda)
    add_subdirectory(pretend_gpu)
  endif()
endif()

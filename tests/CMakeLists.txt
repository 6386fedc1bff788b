find_package(Catch2 3 REQUIRED GLOBAL)  # The examples share these settings.

function(kvpress_configure_test target)
  kvpress_configure(${target})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_compile_definitions(${target} PRIVATE
    KVPRESS_SOURCE_DIR="${PROJECT_SOURCE_DIR}" KVPRESS_BINARY_DIR="${PROJECT_BINARY_DIR}")
  # Tests spend their time in the library, so optimising them would only slow the build.
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE kvpress::kvpress Catch2::Catch2 kvpress_fmt nlohmann_json::nlohmann_json)
endfunction()

# Adds a program of tests, compiled as one unit.
function(kvpress_add_test_program target)
  add_executable(${target})
  kvpress_add_unit(${target} ${target} ${ARGN})
  kvpress_configure_test(${target})
  target_link_libraries(${target} PRIVATE kvpress_test_support Catch2::Catch2WithMain)
  target_precompile_headers(${target} REUSE_FROM kvpress_test_support)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

kvpress_sources(support_sources support)
add_library(kvpress_test_support OBJECT)
kvpress_add_unit(kvpress_test_support support ${support_sources})
kvpress_configure_test(kvpress_test_support)
target_precompile_headers(kvpress_test_support PRIVATE
  <ATen/ATen.h> <catch2/catch_all.hpp> <fmt/ranges.h> <nlohmann/json.hpp> <filesystem> <fstream> <random>)

# One program for each folder of tests.
kvpress_folders(areas)
list(REMOVE_ITEM areas support plugin fuzz sanitize cuda_on_host pretend_gpu)
# On tiny models, waking threads costs more than they save. These areas keep them, to test how the work is shared out.
set(threaded_areas ops cache session model engine)
foreach(area IN LISTS areas)
  kvpress_sources(sources ${area})
  kvpress_add_test_program(${area}_tests ${sources})
  if(area STREQUAL "gpu")
    continue()  # They compare a GPU with the CPU, under scripts/gpu-check or on the pretend GPU.
  endif()
  add_test(NAME ${area} COMMAND ${area}_tests)
  if(NOT area IN_LIST threaded_areas)
    set_tests_properties(${area} PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
  endif()
endforeach()

# These drive the library's own comparison of kernels and twins over all instruction sets.
target_include_directories(ops_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
target_link_libraries(ops_tests PRIVATE kvpress_twin_checks hwy::hwy)
target_link_libraries(pipeline_tests PRIVATE kvpress_prototypes)
target_include_directories(gpu_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
# The intervals are tried on thousands of simulated runs.
target_include_directories(grading_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
# These write rows as a release did.
target_include_directories(reasoning_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
# These also call what only `auto`, `eval` and the engine do, and forge checksums.
target_include_directories(session_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
target_include_directories(cache_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
target_include_directories(engine_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
target_include_directories(pipeline_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
target_link_libraries(session_tests PRIVATE ZLIB::ZLIB)
foreach(area cli pipeline eval reasoning)
  if(area IN_LIST areas)
    add_dependencies(${area}_tests kvpress_cli)
  endif()
endforeach()

add_library(two_presses MODULE plugin/two_presses.cpp)
kvpress_configure_test(two_presses)
set_target_properties(two_presses PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(cli_tests two_presses)

# The server is driven from outside, by OpenAI's own client.
if(TARGET kvpress_server)
  find_program(KVPRESS_PYTEST pytest REQUIRED)
  add_test(NAME server COMMAND ${KVPRESS_PYTEST} --quiet -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/server)
  set_tests_properties(server PROPERTIES ENVIRONMENT "OMP_NUM_THREADS=1;KVPRESS_PROGRAM=$<TARGET_FILE:kvpress_cli>")
endif()

foreach(way installed fetched)
  add_test(NAME package_${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check ${way} ${PROJECT_BINARY_DIR}
    "${CMAKE_PREFIX_PATH}" ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DKVPRESS_UNITY=${KVPRESS_UNITY} --no-warn-unused-cli)
  set_tests_properties(package_${way} PROPERTIES LABELS package)
endforeach()

add_test(NAME package_python COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/python/check ${PROJECT_BINARY_DIR} ${Torch_VERSION})
# It is the longest, so it starts first.
set_tests_properties(package_python PROPERTIES LABELS package COST 1000 TIMEOUT 3000
  ENVIRONMENT "OMP_NUM_THREADS=1;KVPRESS_WERROR=${KVPRESS_WERROR}")

if(KVPRESS_EMULATOR_TESTS)
  add_subdirectory(cuda_on_host)
  # A CUDA LibTorch has taken the dispatch key that the pretend GPU needs.
  if(NOT TARGET torch_cuda)
    add_subdirectory(pretend_gpu)
  endif()
endif()

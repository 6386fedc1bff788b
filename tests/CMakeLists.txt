find_package(Catch2 3.4 REQUIRED GLOBAL)  # The examples share these settings.
include(Catch)

function(kvpress_configure_test target)
  kvpress_configure(${target})
  target_compile_definitions(${target} PRIVATE
    KVPRESS_SOURCE_DIR="${PROJECT_SOURCE_DIR}" KVPRESS_BINARY_DIR="${PROJECT_BINARY_DIR}")
  # Tests spend their time in the library, so optimising them would only slow the build.
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE kvpress::kvpress Catch2::Catch2 kvpress_fmt nlohmann_json::nlohmann_json)
endfunction()

# The tests' own headers are included by their room too.
set(test_headers . kv runtime lab gpu)
list(TRANSFORM test_headers PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)

# Adds a program of tests, compiled as one unit.
function(kvpress_add_test_program target)
  add_executable(${target})
  kvpress_add_unit(${target} ${target} ${ARGN})
  kvpress_configure_test(${target})
  target_include_directories(${target} PRIVATE ${test_headers} ${KVPRESS_PRIVATE_HEADERS})
  target_link_libraries(${target} PRIVATE kvpress_test_support Catch2::Catch2WithMain ZLIB::ZLIB)
  target_precompile_headers(${target} REUSE_FROM kvpress_test_support)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

# Gives ctest each case of `program` that Catch's ARGUMENTS select, as "GROUP: its title". A title that starts
# with a dash would be taken for a flag.
function(kvpress_add_cases group program)
  cmake_parse_arguments(PARSE_ARGV 2 given "" LABEL "ARGUMENTS;ENVIRONMENT")
  # Discovery cannot pass on a list as a property, but it runs each case through this command.
  set_property(TARGET ${program} PROPERTY CROSSCOMPILING_EMULATOR env ${given_ENVIRONMENT})
  catch_discover_tests(${program} DISCOVERY_MODE PRE_TEST TEST_PREFIX "${group}: " TEST_SPEC ${given_ARGUMENTS}
    PROPERTIES LABELS ${given_LABEL})
  set_property(TARGET ${program} PROPERTY CROSSCOMPILING_EMULATOR)
endfunction()

# Gives ctest each of `files` of `program`, as "GROUP: its stem". This is for cases that are quicker than the quarter of
# a second that LibTorch takes to start.
function(kvpress_add_files group program)
  cmake_parse_arguments(PARSE_ARGV 2 given "" LABEL "FILES;ENVIRONMENT")
  foreach(file IN LISTS given_FILES)
    cmake_path(GET file STEM stem)
    add_test(NAME "${group}: ${stem}" COMMAND ${program} --filenames-as-tags "[#${stem}]")
    set_tests_properties("${group}: ${stem}" PROPERTIES LABELS ${given_LABEL} ENVIRONMENT "${given_ENVIRONMENT}")
  endforeach()
endfunction()

kvpress_sources(support_sources support)
add_library(kvpress_test_support OBJECT)
kvpress_add_unit(kvpress_test_support support ${support_sources})
kvpress_configure_test(kvpress_test_support)
target_include_directories(kvpress_test_support PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_precompile_headers(kvpress_test_support PRIVATE
  <ATen/ATen.h> <catch2/catch_all.hpp> <fmt/ranges.h> <nlohmann/json.hpp> <filesystem> <fstream> <random>)

# One program for each room, such as ops_tests for kv/ops.
file(GLOB_RECURSE folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(FILTER folders EXCLUDE REGEX "^gpu/")
list(TRANSFORM folders REPLACE "/[^/]*$" "")
list(REMOVE_DUPLICATES folders)
# On tiny models, waking threads costs more than they save. These rooms keep them, to test how the work is shared out.
set(threaded_rooms ops cache session model engine)
set(quick_rooms core text data grading reasoning)
foreach(folder IN LISTS folders)
  cmake_path(GET folder FILENAME room)
  kvpress_sources(sources ${folder})
  kvpress_add_test_program(${room}_tests ${sources})
  if(room IN_LIST quick_rooms)
    list(FILTER sources INCLUDE REGEX "_test\\.cpp$")
    kvpress_add_files(${room} ${room}_tests LABEL ${room} FILES ${sources} ENVIRONMENT OMP_NUM_THREADS=1)
  elseif(room IN_LIST threaded_rooms)
    kvpress_add_cases(${room} ${room}_tests LABEL ${room})
  else()
    kvpress_add_cases(${room} ${room}_tests LABEL ${room} ENVIRONMENT OMP_NUM_THREADS=1)
  endif()
endforeach()

target_link_libraries(ops_tests PRIVATE kvpress_twin_checks hwy::hwy)
target_link_libraries(prompt_tests PRIVATE kvpress_prototypes)
foreach(room cli sweep)
  target_sources(${room}_tests PRIVATE linked_commands.cpp)
  target_link_libraries(${room}_tests PRIVATE kvpress_commands)
endforeach()
foreach(room cli prompt sweep reasoning)
  add_dependencies(${room}_tests kvpress_cli)
endforeach()

add_library(two_presses MODULE fixtures/plugin/two_presses.cpp)
kvpress_configure_test(two_presses)
set_target_properties(two_presses PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_dependencies(cli_tests two_presses)

# The server is driven from outside, by OpenAI's own client.
if(TARGET kvpress_server)
  find_program(KVPRESS_PYTEST pytest REQUIRED)
  file(GLOB files CONFIGURE_DEPENDS server/test_*.py)
  foreach(file IN LISTS files)
    cmake_path(GET file STEM name)
    add_test(NAME "server: ${name}" COMMAND ${KVPRESS_PYTEST} --quiet -p no:cacheprovider ${file})
    set_tests_properties("server: ${name}" PROPERTIES
      LABELS server ENVIRONMENT "OMP_NUM_THREADS=1;KVPRESS_PROGRAM=$<TARGET_FILE:kvpress_cli>")
  endforeach()
endif()

add_subdirectory(gpu)
add_subdirectory(packaging)

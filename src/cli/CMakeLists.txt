find_package(CLI11 2.3 REQUIRED)
# The Hugging Face client that the program prefers to one on the PATH.
find_program(KVPRESS_HF_PROGRAM hf)

set(document ${PROJECT_SOURCE_DIR}/examples/data/handbook.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${document})
file(READ ${document} text)
file(CONFIGURE OUTPUT demo_document.inc CONTENT "R\"handbook(@text@)handbook\"\n" @ONLY)

# What `doctor` and `profile` compute. The tests link these too.
add_library(kvpress_twin_checks STATIC)
kvpress_add_rooms(kvpress_twin_checks twins)
add_library(kvpress_prototypes STATIC prototypes.cpp)
foreach(part kvpress_twin_checks kvpress_prototypes)
  kvpress_configure_like_library(${part} -O1)
  target_include_directories(${part} PRIVATE ${KVPRESS_PRIVATE_HEADERS})
endforeach()
target_link_libraries(kvpress_twin_checks PRIVATE kvpress::kv)
target_link_libraries(kvpress_prototypes PRIVATE kvpress::runtime)

# All but main(), so that a test can run a command without loading LibTorch anew.
kvpress_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/(twins/[^/]*|prototypes\\.cpp|main\\.cpp)$")
add_library(kvpress_commands STATIC)
kvpress_add_unit(kvpress_commands cli ${sources})
kvpress_configure(kvpress_commands)
# Nothing here is hot, and optimising CLI11 is slow.
target_compile_options(kvpress_commands PRIVATE -O0)
target_compile_definitions(kvpress_commands PRIVATE KVPRESS_HF_PROGRAM="${KVPRESS_HF_PROGRAM}")
target_include_directories(kvpress_commands PUBLIC ${KVPRESS_PRIVATE_HEADERS} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kvpress_commands PRIVATE kvpress_twin_checks kvpress_prototypes kvpress CLI11::CLI11 kvpress_fmt
  nlohmann_json::nlohmann_json kvpress_openmp hwy::hwy ZLIB::ZLIB $<TARGET_NAME_IF_EXISTS:kvpress_server>)

add_executable(kvpress_cli main.cpp)
kvpress_configure(kvpress_cli)
set_target_properties(kvpress_cli PROPERTIES OUTPUT_NAME kvpress)
target_link_libraries(kvpress_cli PRIVATE kvpress_commands)

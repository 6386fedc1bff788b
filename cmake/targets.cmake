# Private headers are included by their room, as in "core/fail.hpp". The program and the tests may use them all.
set(KVPRESS_HEADERS_OF_kv ${PROJECT_SOURCE_DIR}/src/kv)
set(KVPRESS_HEADERS_OF_runtime ${KVPRESS_HEADERS_OF_kv} ${PROJECT_SOURCE_DIR}/src/runtime)
set(KVPRESS_HEADERS_OF_lab ${KVPRESS_HEADERS_OF_runtime} ${PROJECT_SOURCE_DIR}/src/lab)
set(KVPRESS_PRIVATE_HEADERS ${KVPRESS_HEADERS_OF_lab} ${PROJECT_SOURCE_DIR}/src)

# Settings for every target that is built here. None of them reaches the library's users.
function(kvpress_configure target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
    # GCC 12 warns falsely about every `"text" + std::string` (its bug 105329).
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>"
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${KVPRESS_WERROR}>>:-Werror>")
  target_link_directories(${target} PRIVATE ${KVPRESS_TORCH_LIBRARY_DIR})
endfunction()

# Sets `variable` to the .cpp files under the given folders of the current source directory.
function(kvpress_sources variable)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# Sets `variable` to the names of the folders in the current source directory that hold .cpp files.
function(kvpress_folders variable)
  file(GLOB_RECURSE folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  list(FILTER folders INCLUDE REGEX "/")
  list(TRANSFORM folders REPLACE "/.*" "")
  list(REMOVE_DUPLICATES folders)
  set(${variable} ${folders} PARENT_SCOPE)
endfunction()

# Adds sources that are compiled as one unit, because most of a file's cost is the templates that it shares with its
# neighbours. So the names in their anonymous namespaces must differ. A source with flags of its own stays apart.
function(kvpress_add_unit target unit)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${unit})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KVPRESS_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header, in which a member of an anonymous type would be a mistake.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# The settings that the library's precompiled header is made with, and that its users must therefore share.
function(kvpress_configure_like_library target release_optimisation)
  kvpress_configure(${target})
  target_compile_options(${target} PRIVATE -fPIC $<$<CONFIG:Release>:${release_optimisation}>)
  set_target_properties(${target} PROPERTIES VISIBILITY_INLINES_HIDDEN ON)
  target_link_libraries(${target} PRIVATE torch kvpress_fmt nlohmann_json::nlohmann_json kvpress_openmp ZLIB::ZLIB)
  if(NOT target STREQUAL "kvpress_kv_hot")
    target_precompile_headers(${target} REUSE_FROM kvpress_kv_hot)
  endif()
endfunction()

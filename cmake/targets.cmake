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

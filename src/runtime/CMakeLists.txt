find_package(ICU REQUIRED COMPONENTS uc)

# Distributions ship these two without CMake packages.
function(kvpress_find_library target header library)
  find_path(${target}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${target}_LIBRARY ${library} REQUIRED)
  add_library(${target} UNKNOWN IMPORTED)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION ${${target}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${target}_INCLUDE_DIR})
endfunction()
kvpress_find_library(kvpress_pcre2 pcre2.h pcre2-8)
kvpress_find_library(kvpress_utf8proc utf8proc.h utf8proc)
set(text_libraries kvpress_pcre2 kvpress_utf8proc ICU::uc)

kvpress_add_library(runtime)
kvpress_configure_like_library(kvpress_runtime -O2)
target_link_libraries(kvpress_runtime PUBLIC kvpress::kv PRIVATE ${text_libraries})
kvpress_add_rooms(kvpress_runtime model engine)

kvpress_add_part(runtime kvpress_runtime_glue)
kvpress_configure_like_library(kvpress_runtime_glue -O1)
kvpress_add_rooms(kvpress_runtime_glue formats prompt)

# These parts see no torch header.
function(kvpress_add_text_part unit release_optimisation)
  kvpress_add_part(runtime kvpress_${unit})
  kvpress_configure(kvpress_${unit})
  target_compile_options(kvpress_${unit} PRIVATE $<$<CONFIG:Release>:${release_optimisation}>)
  target_link_libraries(kvpress_${unit} PRIVATE kvpress_fmt nlohmann_json::nlohmann_json ZLIB::ZLIB ${text_libraries})
  kvpress_add_unit(kvpress_${unit} ${unit} ${ARGN})
endfunction()
kvpress_sources(text_sources text)
kvpress_sources(jinja_sources text/jinja)
list(REMOVE_ITEM text_sources ${jinja_sources})
kvpress_add_text_part(text -O2 ${text_sources})
kvpress_add_text_part(jinja -O1 ${jinja_sources})

# Presses live in presses/ and are included as <kvpress/presses/NAME.hpp>.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/kvpress)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/presses ${PROJECT_BINARY_DIR}/include/kvpress/presses SYMBOLIC)
set(public_headers ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/include)

# Adds kvpress::NAME. It sees the private headers of the libraries below it and no others, and every symbol that it
# uses must be found when it is linked. So a use in the wrong direction fails the build.
function(kvpress_add_library name)
  set(target kvpress_${name})
  add_library(${target} SHARED)
  add_library(kvpress::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  # A wheel can hold no links, so there a library has one name.
  if(NOT KVPRESS_BUILD_WHEEL)
    set_target_properties(${target} PROPERTIES
      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  endif()
  target_include_directories(${target} PRIVATE ${KVPRESS_HEADERS_OF_${name}})
  # A sanitizer's runtime may come only with the program.
  if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()

# Adds a part of kvpress::LIBRARY that has compiler flags of its own.
function(kvpress_add_part library part)
  add_library(${part} OBJECT ${ARGN})
  set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${part} PRIVATE ${public_headers} ${KVPRESS_HEADERS_OF_${library}})
  target_sources(kvpress_${library} PRIVATE $<TARGET_OBJECTS:${part}>)
endfunction()

# Adds each of the given folders as one unit.
function(kvpress_add_rooms target)
  foreach(room IN LISTS ARGN)
    kvpress_sources(sources ${room})
    kvpress_add_unit(${target} ${room} ${sources})
  endforeach()
endfunction()

# Tensor work happens inside LibTorch and the kernels. So the rooms that every decoding step runs through get -O2, and
# more than -O1 for the others would only slow the build.
add_subdirectory(kv)
if(NOT KVPRESS_BUILD_RUNTIME)
  return()
endif()
add_subdirectory(runtime)
add_subdirectory(lab)

add_library(kvpress INTERFACE)
add_library(kvpress::kvpress ALIAS kvpress)
target_link_libraries(kvpress INTERFACE kvpress::lab kvpress::runtime kvpress::kv)

if(KVPRESS_BUILD_PROGRAM)
  add_subdirectory(server)
  add_subdirectory(cli)
endif()

# Presses live in presses/ and are included as <kvpress/presses/NAME.hpp>.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/kvpress)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/presses ${PROJECT_BINARY_DIR}/include/kvpress/presses SYMBOLIC)

set(public_headers ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/include)
set(private_libraries kvpress_fmt nlohmann_json::nlohmann_json kvpress_pcre2 kvpress_utf8proc ICU::uc hwy::hwy ZLIB::ZLIB)

add_library(kvpress SHARED)
add_library(kvpress::kvpress ALIAS kvpress)

# The library is made of parts that differ in their compiler flags.
function(kvpress_add_part part)
  add_library(${part} OBJECT ${ARGN})
  set_target_properties(${part} PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${part} PRIVATE ${public_headers} ${KVPRESS_PRIVATE_HEADERS})
  target_link_libraries(${part} PRIVATE ${private_libraries})
  target_sources(kvpress PRIVATE $<TARGET_OBJECTS:${part}>)
endfunction()

# Tensor work happens inside LibTorch and the kernels, so more optimisation than this would only slow the build.
# The hot folders are those that every decoding step runs through.
set(hot_folders kv/ops kv/cache kv/press kv/session runtime/model runtime/engine)
kvpress_add_part(kvpress_hot)
kvpress_configure_like_library(kvpress_hot -O2)
target_precompile_headers(kvpress_hot PRIVATE <ATen/ATen.h> <fmt/format.h> <nlohmann/json.hpp> <filesystem>)
kvpress_add_part(kvpress_glue)
kvpress_configure_like_library(kvpress_glue -O1)

file(GLOB folders RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kv/* runtime/* lab/* cli/host cli/twins)
list(REMOVE_ITEM folders runtime/text)
kvpress_add_unit(kvpress_glue prototypes cli/prototypes.cpp)
foreach(folder IN LISTS folders)
  kvpress_sources(sources ${folder})
  list(FILTER sources EXCLUDE REGEX "/ops/(cpu/kernels|cpu/packed|cuda)/[^/]*$")
  cmake_path(GET folder FILENAME room)
  if(folder IN_LIST hot_folders)
    kvpress_add_unit(kvpress_hot ${room} ${sources})
  else()
    kvpress_add_unit(kvpress_glue ${room} ${sources})
  endif()
endforeach()

# The remaining parts see no torch header.
function(kvpress_add_text_part unit release_optimisation)
  kvpress_add_part(kvpress_${unit})
  kvpress_configure(kvpress_${unit})
  target_compile_options(kvpress_${unit} PRIVATE $<$<CONFIG:Release>:${release_optimisation}>)
  kvpress_add_unit(kvpress_${unit} ${unit} ${ARGN})
endfunction()
kvpress_sources(text_sources runtime/text)
kvpress_sources(jinja_sources runtime/text/jinja)
list(REMOVE_ITEM text_sources ${jinja_sources})
kvpress_add_text_part(text -O2 ${text_sources})
kvpress_add_text_part(jinja -O1 ${jinja_sources})

kvpress_sources(kernel_sources kv/ops/cpu/kernels)
kvpress_add_part(kvpress_cpu_kernels kv/ops/cpu/kernels/target.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "/target\\.cpp$")
kvpress_add_unit(kvpress_cpu_kernels kernels ${kernel_sources})
kvpress_sources(packed_sources kv/ops/cpu/packed)
target_sources(kvpress_cpu_kernels PRIVATE ${packed_sources})
# Highway includes the file that HWY_TARGET_INCLUDE names once for each instruction set. That must be the whole unit.
set(name_the_unit "#undef HWY_TARGET_INCLUDE\n#define HWY_TARGET_INCLUDE __BASE_FILE__")
set_target_properties(kvpress_cpu_kernels PROPERTIES
  UNITY_BUILD_CODE_BEFORE_INCLUDE "${name_the_unit}\n#include <hwy/foreach_target.h>"
  UNITY_BUILD_CODE_AFTER_INCLUDE "${name_the_unit}")
kvpress_configure(kvpress_cpu_kernels)
target_link_libraries(kvpress_cpu_kernels PRIVATE kvpress_openmp)
# Unoptimised, they are far too slow, and a project that fetches kvpress may set no build type.
target_compile_options(kvpress_cpu_kernels PRIVATE $<$<NOT:$<CONFIG:Release>>:-O3>)
# With these two checks, GCC needs more than ten minutes and gigabytes for an unrolled file. Bounds are still checked.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  target_compile_options(kvpress_cpu_kernels PRIVATE -fno-sanitize=undefined -fno-sanitize-address-use-after-scope)
endif()
# The kernels keep tiles in arrays of vectors, which scalable targets forbid. The other omissions add nothing here.
set(omitted_targets HWY_ALL_SVE HWY_RVV HWY_SSSE3 HWY_SSE4)
if(hwy_VERSION VERSION_GREATER_EQUAL 1.3)
  list(APPEND omitted_targets HWY_AVX10_2)
endif()
list(JOIN omitted_targets "|" omitted_targets)
target_compile_definitions(kvpress_cpu_kernels PRIVATE "HWY_DISABLED_TARGETS=(${omitted_targets})")

kvpress_configure_like_library(kvpress -O2)
set_target_properties(kvpress PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(kvpress PUBLIC cxx_std_20)
target_include_directories(kvpress
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  PRIVATE ${KVPRESS_PRIVATE_HEADERS})
target_link_directories(kvpress INTERFACE $<BUILD_INTERFACE:${KVPRESS_TORCH_LIBRARY_DIR}>)
target_link_libraries(kvpress PUBLIC torch PRIVATE ${private_libraries} ${CMAKE_DL_LIBS})

# pip's torch 2.11 exports parts of std::filesystem, of which remove_all crashes. So the C++ runtime must come first.
target_link_options(kvpress PUBLIC LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
if(TARGET torch_cuda)
  # The linker checks it against the toolkit's NCCL, which may be older than the one that it loads when it runs.
  target_link_options(kvpress INTERFACE LINKER:--allow-shlib-undefined)
endif()
if(KVPRESS_HAS_CUDA)
  add_subdirectory(${PROJECT_SOURCE_DIR}/cuda ${PROJECT_BINARY_DIR}/cuda)
else()
  target_sources(kvpress PRIVATE kv/ops/cuda/absent.cpp)
endif()
if(KVPRESS_BUILD_PROGRAM)
  add_subdirectory(server)
  add_subdirectory(cli)
endif()

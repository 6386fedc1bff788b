# Presses live in presses/ and are included as <kvpress/presses/NAME.hpp>.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/kvpress)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/presses ${PROJECT_BINARY_DIR}/include/kvpress/presses SYMBOLIC)

function(kvpress_add_part target)
  add_library(${target} OBJECT ${ARGN})
  kvpress_configure(${target})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()

# These two parts see no torch header, which keeps them quick to compile.
kvpress_sources(text_sources text)
kvpress_add_part(kvpress_text ${text_sources})
target_link_libraries(kvpress_text PRIVATE kvpress_fmt nlohmann_json::nlohmann_json kvpress_pcre2 kvpress_utf8proc
  ICU::uc ICU::i18n)

kvpress_sources(kernel_sources ops/cpu/kernels)
kvpress_add_part(kvpress_cpu_kernels ${kernel_sources})
target_link_libraries(kvpress_cpu_kernels PRIVATE hwy::hwy kvpress_openmp)
# Unoptimised, they are far too slow, and a project that fetches kvpress may set no build type.
target_compile_options(kvpress_cpu_kernels PRIVATE $<$<NOT:$<CONFIG:Release>>:-O3>)
# The kernels keep tiles in arrays of vectors, which scalable targets forbid. The other omissions add nothing here.
set(omitted_targets HWY_ALL_SVE HWY_RVV HWY_SSSE3 HWY_SSE4 HWY_AVX3_DL)
if(hwy_VERSION VERSION_GREATER_EQUAL 1.3)
  list(APPEND omitted_targets HWY_AVX10_2)
endif()
list(JOIN omitted_targets "|" omitted_targets)
target_compile_definitions(kvpress_cpu_kernels PRIVATE "HWY_DISABLED_TARGETS=(${omitted_targets})")

kvpress_sources(sources core ops cache press presses session model pipeline host grading data runs eval reasoning)
list(FILTER sources EXCLUDE REGEX "/ops/(cpu/kernels|cuda)/[^/]*$")
add_library(kvpress SHARED ${sources} $<TARGET_OBJECTS:kvpress_text> $<TARGET_OBJECTS:kvpress_cpu_kernels>)
add_library(kvpress::kvpress ALIAS kvpress)
kvpress_configure(kvpress)
set_target_properties(kvpress PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(kvpress PUBLIC cxx_std_20)
# Tensor work happens inside LibTorch and the kernels; -O3 here would only slow the build.
target_compile_options(kvpress PRIVATE $<$<CONFIG:Release>:-O2>)
target_include_directories(kvpress
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_directories(kvpress INTERFACE $<BUILD_INTERFACE:${KVPRESS_TORCH_LIBRARY_DIR}>)
target_link_libraries(kvpress
  PUBLIC torch
  PRIVATE kvpress_fmt nlohmann_json::nlohmann_json kvpress_pcre2 kvpress_utf8proc hwy::hwy kvpress_openmp ZLIB::ZLIB
    ICU::uc ICU::i18n ${CMAKE_DL_LIBS})
target_precompile_headers(kvpress PRIVATE <ATen/ATen.h> <fmt/format.h> <nlohmann/json.hpp> <filesystem>)

# pip's torch 2.11 exports parts of std::filesystem, of which remove_all crashes. So the C++ runtime must come first.
target_link_options(kvpress PUBLIC LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
if(TARGET torch_cuda)
  # The linker checks it against the toolkit's NCCL, which may be older than the one that it loads when it runs.
  target_link_options(kvpress INTERFACE LINKER:--allow-shlib-undefined)
endif()
if(KVPRESS_HAS_CUDA)
  add_subdirectory(${PROJECT_SOURCE_DIR}/cuda ${PROJECT_BINARY_DIR}/cuda)
else()
  target_sources(kvpress PRIVATE ops/cuda/absent.cpp)
endif()
if(KVPRESS_BUILD_PROGRAM)
  add_subdirectory(cli)
endif()

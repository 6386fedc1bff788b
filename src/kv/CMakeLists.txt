kvpress_add_library(kv)
set_target_properties(kvpress_kv PROPERTIES OUTPUT_NAME kvpress)
target_compile_features(kvpress_kv PUBLIC cxx_std_20)
target_include_directories(kvpress_kv PUBLIC "$<BUILD_INTERFACE:${public_headers}>")
target_link_directories(kvpress_kv INTERFACE $<BUILD_INTERFACE:${KVPRESS_TORCH_LIBRARY_DIR}>)
target_link_libraries(kvpress_kv PUBLIC torch PRIVATE hwy::hwy ${CMAKE_DL_LIBS})
# pip's torch 2.11 exports parts of std::filesystem, of which remove_all crashes. So the C++ runtime must come first.
target_link_options(kvpress_kv PUBLIC LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
if(TARGET torch_cuda)
  # The linker checks it against the toolkit's NCCL, which may be older than the one that it loads when it runs.
  target_link_options(kvpress_kv INTERFACE LINKER:--allow-shlib-undefined)
endif()

kvpress_add_part(kv kvpress_kv_hot)
kvpress_configure_like_library(kvpress_kv_hot -O2)
target_precompile_headers(kvpress_kv_hot PRIVATE <ATen/ATen.h> <fmt/format.h> <nlohmann/json.hpp> <filesystem>)
kvpress_sources(sources ops)
list(FILTER sources EXCLUDE REGEX "/ops/(cpu/kernels|cpu/packed|cuda)/[^/]*$")
kvpress_add_unit(kvpress_kv_hot ops ${sources})
kvpress_add_rooms(kvpress_kv_hot cache press session)
# Only now, as it reuses that precompiled header.
kvpress_configure_like_library(kvpress_kv -O2)

kvpress_add_part(kv kvpress_kv_glue)
kvpress_configure_like_library(kvpress_kv_glue -O1)
kvpress_add_rooms(kvpress_kv_glue core auto)

# The CPU kernels see no torch header.
kvpress_sources(kernel_sources ops/cpu/kernels)
kvpress_add_part(kv kvpress_cpu_kernels ops/cpu/kernels/target.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "/target\\.cpp$")
kvpress_add_unit(kvpress_cpu_kernels kernels ${kernel_sources})
kvpress_sources(packed_sources ops/cpu/packed)
target_sources(kvpress_cpu_kernels PRIVATE ${packed_sources})
# Highway includes the file that HWY_TARGET_INCLUDE names once for each instruction set. That must be the whole unit.
set(name_the_unit "#undef HWY_TARGET_INCLUDE\n#define HWY_TARGET_INCLUDE __BASE_FILE__")
set_target_properties(kvpress_cpu_kernels PROPERTIES
  UNITY_BUILD_CODE_BEFORE_INCLUDE "${name_the_unit}\n#include <hwy/foreach_target.h>"
  UNITY_BUILD_CODE_AFTER_INCLUDE "${name_the_unit}")
kvpress_configure(kvpress_cpu_kernels)
target_link_libraries(kvpress_cpu_kernels PRIVATE kvpress_openmp kvpress_fmt hwy::hwy)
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

if(KVPRESS_HAS_CUDA)
  add_subdirectory(${PROJECT_SOURCE_DIR}/cuda ${PROJECT_BINARY_DIR}/cuda)
else()
  target_sources(kvpress_kv PRIVATE ops/cuda/absent.cpp)
endif()

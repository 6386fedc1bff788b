# The library has its own ops::cuda::backend(), over the emulated kernels. Loaded first, it takes the place of
# libkvpress's. The kernels' other symbols stay hidden, so that the two sets do not mix.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
set(emulated ${kernels} ../cuda_on_host/emulator.cpp)
set_source_files_properties(${emulated} PROPERTIES LANGUAGE CXX SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O2;-fno-strict-aliasing;-fvisibility=hidden;-Wno-unknown-pragmas")
kvpress_sources(sources device)
add_library(pretend_gpu SHARED ${sources} ${emulated}
  ${PROJECT_SOURCE_DIR}/src/ops/cuda/ops.cpp ${PROJECT_SOURCE_DIR}/src/ops/cuda/default_stream.cpp)
kvpress_configure(pretend_gpu)
target_compile_options(pretend_gpu PRIVATE -O1)
target_include_directories(pretend_gpu PRIVATE .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/cuda)
target_link_libraries(pretend_gpu PRIVATE kvpress::kvpress nlohmann_json::nlohmann_json)
target_precompile_headers(pretend_gpu PRIVATE <ATen/ATen.h>)

# The library has its own ops::cuda::backend(), over the emulated kernels. Loaded first, it takes the place of
# libkvpress's. The kernels' other symbols stay hidden, so that the two sets do not mix.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
set(emulated ${kernels} ../cuda_on_host/context.cpp ../cuda_on_host/emulator.cpp)
set(options -O3 -ffp-contract=off -fno-strict-aliasing -fvisibility=hidden -Wno-unknown-pragmas)
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"x86-64-v3\"); }" KVPRESS_HOST_HAS_AVX2)
if(KVPRESS_HOST_HAS_AVX2)
  list(APPEND options -march=x86-64-v3)
endif()
set_source_files_properties(${emulated} PROPERTIES LANGUAGE CXX SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "${options}")
kvpress_sources(sources device)
add_library(pretend_gpu SHARED ${emulated})
kvpress_add_unit(pretend_gpu device ${sources} ${KVPRESS_CUDA_FRONTS})
kvpress_configure_like_library(pretend_gpu -O2)
target_include_directories(pretend_gpu PRIVATE .. ${KVPRESS_PRIVATE_HEADERS} ${PROJECT_SOURCE_DIR}/cuda)
target_link_libraries(pretend_gpu PRIVATE kvpress::kv)

function(kvpress_add_pretend_cases group program)
  kvpress_add_cases(pretend_gpu_${group} ${program} LABEL pretend-gpu ${ARGN} ENVIRONMENT OMP_NUM_THREADS=1)
endfunction()

# What only the pretend GPU can show.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
kvpress_add_test_program(pretend_gpu_tests ${sources})
# First, so that it is loaded before libkvpress.
get_target_property(libraries pretend_gpu_tests LINK_LIBRARIES)
set_target_properties(pretend_gpu_tests PROPERTIES LINK_LIBRARIES "pretend_gpu;${libraries}")
add_dependencies(pretend_gpu_tests kvpress_cli)
kvpress_add_pretend_cases(own pretend_gpu_tests ARGUMENTS "~[program]~[alone]"
  ENVIRONMENT PRETEND_GPUS=2 KVPRESS_TEST_DEVICE=cuda)
kvpress_add_pretend_cases(solvers pretend_gpu_tests ARGUMENTS "[solvers]" ENVIRONMENT KVPRESS_TEST_DEVICE=cuda)
foreach(fault too_old no_nvrtc)
  kvpress_add_pretend_cases(${fault} pretend_gpu_tests ARGUMENTS "[${fault}]"
    ENVIRONMENT KVPRESS_TEST_DEVICE=cuda PRETEND_GPU_FAULT=${fault})
endforeach()
# These go through scripts/pretend-gpu, which would configure a build anew that the scripts did not set up.
if(CMAKE_MAKE_PROGRAM STREQUAL "${CMAKE_PREFIX_PATH}/bin/ninja")
  kvpress_add_pretend_cases(program pretend_gpu_tests ARGUMENTS "[program]"
    ENVIRONMENT KVPRESS_ENV=${CMAKE_PREFIX_PATH} KVPRESS_BUILD_DIR=${PROJECT_BINARY_DIR} KVPRESS_LIBTORCH=cpu)
endif()

# The ordinary tests again, as on a real GPU. Emulated kernels are slow, so most take the twins.
set(on_gpu LD_PRELOAD=$<TARGET_FILE_NAME:pretend_gpu> LD_LIBRARY_PATH=$<TARGET_FILE_DIR:pretend_gpu>
  KVPRESS_TEST_DEVICE=cuda)
kvpress_add_pretend_cases(ops ops_tests ENVIRONMENT ${on_gpu})
kvpress_add_pretend_cases(against_cpu gpu_tests ENVIRONMENT ${on_gpu})
kvpress_add_pretend_cases(routes model_tests ARGUMENTS "[gpu-routes]" ENVIRONMENT ${on_gpu})

# These files test parsing, bookkeeping or statistics, which are the same on any device.
set(host_only gguf gguf_tokens hub scheduler data_sets ranks squad statistics tasks stored_references)
list(JOIN host_only "|" host_only)
foreach(folder kv/cache kv/press kv/session runtime/model runtime/engine runtime/prompt lab/sweep lab/reasoning)
  cmake_path(GET folder FILENAME room)
  file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${folder}/*_test.cpp)
  list(FILTER files EXCLUDE REGEX "/(${host_only})_test\\.cpp$")
  kvpress_add_files(pretend_gpu_${room} ${room}_tests LABEL pretend-gpu FILES ${files}
    ENVIRONMENT ${on_gpu} OMP_NUM_THREADS=1 KVPRESS_KERNELS=reference)
endforeach()

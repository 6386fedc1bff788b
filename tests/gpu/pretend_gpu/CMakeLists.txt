# The library has its own ops::cuda::backend(), over the emulated kernels. Loaded first, it takes the place of
# libkvpress's. The kernels' other symbols stay hidden, so that the two sets do not mix.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
set(emulated ${kernels} ../cuda_on_host/emulator.cpp)
set_source_files_properties(${emulated} PROPERTIES LANGUAGE CXX SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O2;-fno-strict-aliasing;-fvisibility=hidden;-Wno-unknown-pragmas")
kvpress_sources(sources device)
add_library(pretend_gpu SHARED ${emulated})
kvpress_add_unit(pretend_gpu device ${sources} ${KVPRESS_CUDA_FRONTS})
kvpress_configure_like_library(pretend_gpu -O1)
target_include_directories(pretend_gpu PRIVATE .. ${KVPRESS_PRIVATE_HEADERS} ${PROJECT_SOURCE_DIR}/cuda)
target_link_libraries(pretend_gpu PRIVATE kvpress::kv)

function(kvpress_add_pretend_test name environment)
  add_test(NAME pretend_gpu_${name} COMMAND ${ARGN})
  set_tests_properties(pretend_gpu_${name} PROPERTIES LABELS pretend-gpu ENVIRONMENT "OMP_NUM_THREADS=1;${environment}")
endfunction()

# What only the pretend GPU can show.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
kvpress_add_test_program(pretend_gpu_tests ${sources})
# First, so that it is loaded before libkvpress.
get_target_property(libraries pretend_gpu_tests LINK_LIBRARIES)
set_target_properties(pretend_gpu_tests PROPERTIES LINK_LIBRARIES "pretend_gpu;${libraries}")
add_dependencies(pretend_gpu_tests kvpress_cli)
target_include_directories(pretend_gpu_tests PRIVATE ${KVPRESS_PRIVATE_HEADERS})
kvpress_add_pretend_test(own "PRETEND_GPUS=2;KVPRESS_TEST_DEVICE=cuda" pretend_gpu_tests "~[program]~[alone]")
# Each of these needs a process in which nothing has happened yet.
kvpress_add_pretend_test(solvers "KVPRESS_TEST_DEVICE=cuda" pretend_gpu_tests "[solvers]")
foreach(fault too_old no_nvrtc)
  kvpress_add_pretend_test(${fault} "KVPRESS_TEST_DEVICE=cuda;PRETEND_GPU_FAULT=${fault}" pretend_gpu_tests "[${fault}]")
endforeach()
# These go through scripts/pretend-gpu, which would configure a build anew that the scripts did not set up.
if(CMAKE_MAKE_PROGRAM STREQUAL "${CMAKE_PREFIX_PATH}/bin/ninja")
  kvpress_add_pretend_test(program
    "KVPRESS_ENV=${CMAKE_PREFIX_PATH};KVPRESS_BUILD_DIR=${PROJECT_BINARY_DIR};KVPRESS_LIBTORCH=cpu"
    pretend_gpu_tests "[program]")
endif()

# The ordinary tests again, as on a real GPU. Emulated kernels are slow, so most take the twins.
set(on_gpu LD_PRELOAD=$<TARGET_FILE_NAME:pretend_gpu> LD_LIBRARY_PATH=$<TARGET_FILE_DIR:pretend_gpu>
  KVPRESS_TEST_DEVICE=cuda)
kvpress_add_pretend_test(ops "${on_gpu}" ops_tests)
kvpress_add_pretend_test(against_cpu "${on_gpu}" gpu_tests)
kvpress_add_pretend_test(routes "${on_gpu}" model_tests "[gpu-routes]")
foreach(area cache press session model engine pipeline eval reasoning)
  if(TARGET ${area}_tests)
    kvpress_add_pretend_test(${area} "${on_gpu};KVPRESS_KERNELS=reference" ${area}_tests)
  endif()
endforeach()

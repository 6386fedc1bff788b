# The CUDA sources, unchanged, as C++ under the emulator and AddressSanitizer.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Wno-unknown-pragmas)
add_executable(cuda_on_host_tests context.cpp emulator.cpp ${kernels})
kvpress_add_unit(cuda_on_host_tests with_torch kernels_test.cpp
  ${KVPRESS_CUDA_FRONTS} ${PROJECT_SOURCE_DIR}/src/kv/ops/cuda/default_stream.cpp)
kvpress_configure(cuda_on_host_tests)
set_target_properties(cuda_on_host_tests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests CXX_VISIBILITY_PRESET hidden)
target_include_directories(cuda_on_host_tests PRIVATE .. ../.. ${KVPRESS_PRIVATE_HEADERS} ${PROJECT_SOURCE_DIR}/cuda)
target_compile_definitions(cuda_on_host_tests PRIVATE KVPRESS_CUDA_DIR="${PROJECT_SOURCE_DIR}/cuda")
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
target_compile_options(cuda_on_host_tests PRIVATE -O1 -g1 -fno-strict-aliasing ${sanitizers})
target_link_options(cuda_on_host_tests PRIVATE ${sanitizers} -static-libasan -static-libubsan)
target_link_libraries(cuda_on_host_tests PRIVATE kvpress_twin_checks kvpress::kv kvpress_fmt Catch2::Catch2WithMain)

foreach(part twins barriers)
  add_test(NAME cuda_on_host_${part} COMMAND cuda_on_host_tests "[${part}]")
  # LibTorch never frees its registries.
  set_tests_properties(cuda_on_host_${part} PROPERTIES
    LABELS cuda-on-host ENVIRONMENT ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0)
endforeach()

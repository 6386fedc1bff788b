file(GLOB kernels CONFIGURE_DEPENDS *.cu)
add_library(kvpress_cuda_kernels OBJECT ${kernels})
set_target_properties(kvpress_cuda_kernels PROPERTIES
  CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_ARCHITECTURES "${KVPRESS_CUDA_ARCHITECTURES}"
  POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
target_include_directories(kvpress_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR}/include ${KVPRESS_HEADERS_OF_kv})
target_compile_options(kvpress_cuda_kernels PRIVATE -lineinfo -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  $<$<BOOL:${KVPRESS_WERROR}>:--Werror=all-warnings -Xptxas=--warning-as-error>)

# This needs LibTorch's CUDA headers, which a CPU build has too, so it is always compiled.
add_library(kvpress_cuda_stream OBJECT ${PROJECT_SOURCE_DIR}/src/kv/ops/cuda/stream.cpp)
kvpress_configure(kvpress_cuda_stream)
set_target_properties(kvpress_cuda_stream PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(kvpress_cuda_stream PRIVATE ${PROJECT_SOURCE_DIR}/include ${KVPRESS_HEADERS_OF_kv})
target_include_directories(kvpress_cuda_stream SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(kvpress_cuda_stream PRIVATE torch)

if(TARGET torch_cuda)
  target_sources(kvpress_kv PRIVATE $<TARGET_OBJECTS:kvpress_cuda_stream>)
else()
  target_compile_definitions(kvpress_cuda_stream PRIVATE C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
  kvpress_add_unit(kvpress_kv cuda ${PROJECT_SOURCE_DIR}/src/kv/ops/cuda/default_stream.cpp)
  add_dependencies(kvpress_kv kvpress_cuda_stream)
endif()
kvpress_add_unit(kvpress_kv cuda ${KVPRESS_CUDA_FRONTS})
target_sources(kvpress_kv PRIVATE $<TARGET_OBJECTS:kvpress_cuda_kernels>)
target_include_directories(kvpress_kv PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
find_package(CUDAToolkit REQUIRED)
target_link_libraries(kvpress_kv PRIVATE CUDA::cudart_static)

if(NOT KVPRESS_BUILD_WHEEL)
  # A CUDA LibTorch adds its own architectures and options to these flags. Our kernels see no torch header.
  set(own_cuda_flags "${CMAKE_CUDA_FLAGS}")
  find_package(Torch 2.10 REQUIRED)
  set(CMAKE_CUDA_FLAGS "${own_cuda_flags}")
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

find_package(ZLIB REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(hwy 1.2 CONFIG REQUIRED)

# pip's torch has fmt's headers among its own, where they would shadow those of any fmt library that is linked.
add_library(kvpress_fmt INTERFACE IMPORTED)
if(EXISTS ${TORCH_INSTALL_PREFIX}/include/fmt/format-inl.h AND NOT EXISTS ${TORCH_INSTALL_PREFIX}/lib/cmake/fmt)
  target_include_directories(kvpress_fmt INTERFACE ${TORCH_INSTALL_PREFIX}/include)
  target_compile_definitions(kvpress_fmt INTERFACE FMT_HEADER_ONLY)
else()
  find_package(fmt 10 REQUIRED)
  target_link_libraries(kvpress_fmt INTERFACE fmt::fmt)
endif()

# A conda environment's libraries need its own libstdc++, which may be newer than the compiler's.
cmake_path(GET TORCH_LIBRARY PARENT_PATH KVPRESS_TORCH_LIBRARY_DIR)

# By flag and not by OpenMP::OpenMP_CXX's full path, so that our kernels share LibTorch's runtime and its threads.
add_library(kvpress_openmp INTERFACE IMPORTED)
target_compile_options(kvpress_openmp INTERFACE $<$<COMPILE_LANGUAGE:CXX>:${OpenMP_CXX_FLAGS}>)
target_link_options(kvpress_openmp INTERFACE $<HOST_LINK:${OpenMP_CXX_FLAGS}>)

# These compare a GPU with the CPU, under scripts/gpu-check or on the pretend GPU.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
kvpress_add_test_program(gpu_tests ${sources})

if(KVPRESS_EMULATOR_TESTS)
  add_subdirectory(cuda_on_host)
  # A CUDA LibTorch has taken the dispatch key that the pretend GPU needs.
  if(NOT TARGET torch_cuda)
    add_subdirectory(pretend_gpu)
  endif()
endif()

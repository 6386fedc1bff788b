# What a wheel is built against: the torch that Python imports, and the libraries of environment.yml beside this file.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# pip hides the installed packages from a build through these variables, but their torch is the one that will run it.
set(KVPRESS_TORCH_PYTHON ${CMAKE_COMMAND} -E env PYTHONDONTWRITEBYTECODE=1)
if("$ENV{PYTHONPATH}" MATCHES "pip-build-env")
  list(APPEND KVPRESS_TORCH_PYTHON --unset=PYTHONPATH --unset=PYTHONNOUSERSITE)
endif()
list(APPEND KVPRESS_TORCH_PYTHON ${Python_EXECUTABLE})
execute_process(COMMAND ${KVPRESS_TORCH_PYTHON} -c
  "import torch; print(torch.__path__[0], torch.__version__, torch.version.cuda or 'OFF', sep=';')"
  OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE reason RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "libkvpress is built against the torch that ${Python_EXECUTABLE} imports, so install torch first. "
    "If it is installed, build with --no-build-isolation.\n${reason}")
endif()
list(POP_FRONT found torch_folder KVPRESS_TORCH_VERSION torch_cuda_version)
if(KVPRESS_TORCH_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "libkvpress needs torch 2.10 or later, but ${Python_EXECUTABLE} has ${KVPRESS_TORCH_VERSION}")
endif()

# Not by torch's own CMake package, which for pip's usual torch demands a CUDA Toolkit. Conda's torch holds only links.
file(REAL_PATH ${torch_folder}/lib/libtorch.so TORCH_LIBRARY)
cmake_path(GET TORCH_LIBRARY PARENT_PATH torch_libraries)
cmake_path(GET torch_libraries PARENT_PATH TORCH_INSTALL_PREFIX)
set(KVPRESS_TORCH_PYTHON_LIBRARY ${torch_folder}/lib/libtorch_python.so)
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE
  ${TORCH_INSTALL_PREFIX}/include ${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include)
# No symbol of libtorch is used, but it is what loads the CUDA backend into the program.
target_link_libraries(torch INTERFACE "-Wl,--push-state,--no-as-needed,${TORCH_LIBRARY},--pop-state"
  ${torch_libraries}/libtorch_cpu.so ${torch_libraries}/libc10.so)
if(torch_cuda_version)
  add_library(torch_cuda INTERFACE IMPORTED)
  target_link_libraries(torch INTERFACE ${torch_libraries}/libtorch_cuda.so ${torch_libraries}/libc10_cuda.so)
else()
  set(KVPRESS_CUDA OFF)
endif()

execute_process(COMMAND bash -c "source scripts/common.sh && wheel_environment" WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  OUTPUT_VARIABLE KVPRESS_WHEEL_ENV OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE reason)
if(NOT IS_DIRECTORY "${KVPRESS_WHEEL_ENV}")
  message(FATAL_ERROR "there is no folder with the libraries of python/packaging/environment.yml: ${reason}")
endif()
list(PREPEND CMAKE_PREFIX_PATH ${KVPRESS_WHEEL_ENV})
set(ZLIB_ROOT ${KVPRESS_WHEEL_ENV})
# Ahead of torch's folder, which may have other versions of these.
find_package(pybind11 3 CONFIG REQUIRED)
include_directories(SYSTEM ${pybind11_INCLUDE_DIR} ${KVPRESS_WHEEL_ENV}/include)
# The client of this machine would be of no use where the wheel is installed.
set(KVPRESS_HF_PROGRAM "")

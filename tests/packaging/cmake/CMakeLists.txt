# A user's project, which gets kvpress from an installed package, or from git if KVPRESS_GIT is set.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(KVPRESS_GIT)
  include(FetchContent)
  FetchContent_Declare(kvpress GIT_REPOSITORY ${KVPRESS_GIT} GIT_TAG snapshot)
  FetchContent_MakeAvailable(kvpress)
else()
  find_package(kvpress ${KVPRESS_WANTED} REQUIRED ${KVPRESS_COMPONENTS})
endif()

if(KVPRESS_KV_ALONE)
  add_executable(own_model ../../../examples/own_model.cpp)
  target_link_libraries(own_model PRIVATE kvpress::kv)
else()
  add_executable(quickstart ../../../examples/quickstart.cpp)
  target_link_libraries(quickstart PRIVATE kvpress::kvpress)
endif()

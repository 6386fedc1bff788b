# A standalone project: cmake -S . -B build -DCMAKE_PREFIX_PATH=<where kvpress is installed>
cmake_minimum_required(VERSION 3.25)
project(value_norm LANGUAGES CXX)

find_package(kvpress REQUIRED)

add_library(value_norm MODULE value_norm.cpp)
target_link_libraries(value_norm PRIVATE kvpress::kv)

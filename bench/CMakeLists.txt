find_package(benchmark REQUIRED)

add_executable(kernel_bench kernels.cpp)
kvpress_configure_like_library(kernel_bench -O1)
target_link_libraries(kernel_bench PRIVATE kvpress::kvpress benchmark::benchmark)

add_library(repeat_pass MODULE repeat_pass.cpp)
kvpress_configure_like_library(repeat_pass -O1)
target_link_libraries(repeat_pass PRIVATE kvpress::kvpress)

add_executable(ceilings ceilings.cpp)
kvpress_configure(ceilings)
target_compile_options(ceilings PRIVATE -O3 -march=native -ffp-contract=fast)
target_link_libraries(ceilings PRIVATE kvpress_openmp)

add_executable(sharing_bench sharing.cpp)
kvpress_configure_like_library(sharing_bench -O1)
target_link_libraries(sharing_bench PRIVATE kvpress::kvpress)

add_executable(chats_bench chats.cpp)
kvpress_configure_like_library(chats_bench -O1)
target_link_libraries(chats_bench PRIVATE kvpress::kvpress kvpress_fmt nlohmann_json::nlohmann_json)

add_executable(write_logits write_logits.cpp)
kvpress_configure_like_library(write_logits -O1)
target_link_libraries(write_logits PRIVATE kvpress::kvpress)

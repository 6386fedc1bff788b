kvpress_add_library(lab -O1)
target_link_libraries(kvpress_lab PUBLIC kvpress::runtime)
kvpress_folders(rooms)
kvpress_add_rooms(kvpress_lab ${rooms})

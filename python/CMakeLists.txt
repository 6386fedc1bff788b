kvpress_sources(sources src)
pybind11_add_module(_core NO_EXTRAS)
kvpress_add_unit(_core bindings ${sources} ${PROJECT_SOURCE_DIR}/src/cli/host/downloader.cpp)
kvpress_configure(_core)
# The work is in the library, and optimising pybind11 further is slow.
target_compile_options(_core PRIVATE -O1)
target_include_directories(_core PRIVATE ${KVPRESS_PRIVATE_HEADERS})
target_link_libraries(_core PRIVATE kvpress kvpress_fmt nlohmann_json::nlohmann_json ${KVPRESS_TORCH_PYTHON_LIBRARY})

# LibTorch is not looked for: it is loaded before us.
set(libraries kvpress_kv kvpress_runtime kvpress_lab)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
set_target_properties(${libraries} kvpress_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")

install(DIRECTORY libkvpress DESTINATION . PATTERN __pycache__ EXCLUDE)
install(TARGETS _core DESTINATION libkvpress)
install(TARGETS ${libraries} DESTINATION libkvpress/lib)
install(TARGETS kvpress_cli DESTINATION libkvpress/bin)
install(PROGRAMS packaging/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME kvpress)
file(CONFIGURE OUTPUT torch_version.txt CONTENT "${KVPRESS_TORCH_VERSION}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt DESTINATION libkvpress)

function(kvpress_finish_package script)
  list(JOIN KVPRESS_TORCH_PYTHON "]] [[" python)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${python}]]
    [[${CMAKE_CURRENT_SOURCE_DIR}/packaging/${script}]] \"\${CMAKE_INSTALL_PREFIX}/libkvpress\" ${ARGN})")
endfunction()
kvpress_finish_package(bundle_libraries.py "[[${KVPRESS_WHEEL_ENV}]]")
kvpress_finish_package(write_press_stubs.py)

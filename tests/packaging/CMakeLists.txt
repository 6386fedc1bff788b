# scripts/test leaves this label out, unless it is given --all.
foreach(way installed fetched)
  add_test(NAME package_${way} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cmake/check ${way} ${PROJECT_BINARY_DIR}
    "${CMAKE_PREFIX_PATH}" ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DKVPRESS_UNITY=${KVPRESS_UNITY} --no-warn-unused-cli)
  set_tests_properties(package_${way} PROPERTIES LABELS package)
endforeach()

add_test(NAME package_python COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/python/check ${PROJECT_BINARY_DIR} ${Torch_VERSION})
# It is the longest, so it starts first.
set_tests_properties(package_python PROPERTIES LABELS package COST 1000 TIMEOUT 3000
  ENVIRONMENT "OMP_NUM_THREADS=1;KVPRESS_WERROR=${KVPRESS_WERROR}")

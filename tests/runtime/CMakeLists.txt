add_executable(runtime_fetcher fetcher.cc)
target_link_libraries(runtime_fetcher PRIVATE pagewarp)
target_include_directories(runtime_fetcher PRIVATE ..)

set(stub_root ${CMAKE_CURRENT_BINARY_DIR}/stubs)
foreach(major IN ITEMS 12 13)
  add_library(stub_cuda_${major} MODULE stub_cuda.cc)
  target_compile_definitions(stub_cuda_${major} PRIVATE STUB_MAJOR=${major})
  set_target_properties(stub_cuda_${major} PROPERTIES
    OUTPUT_NAME nvrtc SUFFIX .so.${major} LIBRARY_OUTPUT_DIRECTORY ${stub_root}/${major}/lib)
endforeach()

add_executable(runtime_tests cache_entry_test.cc cache_test.cc compile_test.cc
                             device_limits_test.cc nvrtc_search_test.cc threads_test.cc)
target_link_libraries(runtime_tests PRIVATE pagewarp GTest::gmock_main)
target_include_directories(runtime_tests PRIVATE ..)
target_compile_definitions(runtime_tests PRIVATE
  PW_FETCHER_PATH="$<TARGET_FILE:runtime_fetcher>" PW_STUB_ROOT="${stub_root}"
  PW_SAMPLES="${PROJECT_SOURCE_DIR}/tests/python/data")
# These tests spend their time in NVRTC, so optimising them would only slow the build.
target_compile_options(runtime_tests PRIVATE -O0)
add_dependencies(runtime_tests runtime_fetcher stub_cuda_12 stub_cuda_13)
gtest_discover_tests(runtime_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

add_executable(runtime_device_tests cuda_device_test.cc)
target_link_libraries(runtime_device_tests PRIVATE pagewarp GTest::gmock_main)
target_include_directories(runtime_device_tests PRIVATE ..)
target_compile_options(runtime_device_tests PRIVATE -O0)
add_dependencies(runtime_device_tests pagewarp_sim)
add_test(NAME Gpu.OnTheSimulator COMMAND runtime_device_tests)
set_tests_properties(Gpu.OnTheSimulator PROPERTIES TIMEOUT 120 ENVIRONMENT
  "PAGEWARP_DRIVER_LIBRARY=$<TARGET_FILE:pagewarp_sim>;PAGEWARP_NVRTC_LIBRARY=$<TARGET_FILE:pagewarp_sim>")

find_path(PAGEWARP_CUDA_HEADERS nvrtc.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda
          PATH_SUFFIXES include)
if(EXISTS ${PAGEWARP_CUDA_HEADERS}/cuda.h)
  add_library(cuda_abi_test OBJECT cuda_abi_test.cc)
  target_link_libraries(cuda_abi_test PRIVATE pagewarp)
  target_include_directories(cuda_abi_test SYSTEM PRIVATE ${PAGEWARP_CUDA_HEADERS})
else()
  message(STATUS "cuda.h was not found, so our driver declarations are not compared with it")
endif()

add_test(NAME InstalledPackage.BuildsTheExamples
  COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples
          -DWORK=${CMAKE_CURRENT_BINARY_DIR}/package -DGENERATOR=${CMAKE_GENERATOR}
          -DCOMPILER=${CMAKE_CXX_COMPILER} -DFLAGS=${CMAKE_CXX_FLAGS}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)

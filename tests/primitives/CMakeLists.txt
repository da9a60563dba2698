# One binary that tests each instruction, on the simulator here and on a GPU wherever it is copied.
include(embed_program.cmake)

add_executable(pagewarp_primitive_tests convert_test.cc hopper_test.cc math_test.cc mixed_test.cc
                                        nvrtc_test.cc portable_test.cc)
embed_program(pagewarp_primitive_tests portable_program kernels/args.h kernels/portable.cuh)
embed_program(pagewarp_primitive_tests hopper_program kernels/args.h kernels/hopper.cuh)
embed_program(pagewarp_primitive_tests number_program kernels/args.h kernels/numbers.cuh)
embed_program(pagewarp_primitive_tests mixed_program kernels/args.h kernels/mixed.cuh)
target_include_directories(pagewarp_primitive_tests PRIVATE ..)
target_link_libraries(pagewarp_primitive_tests PRIVATE pagewarp GTest::gtest_main)
target_compile_options(pagewarp_primitive_tests PRIVATE -O0 -Wno-psabi)
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_link_options(pagewarp_primitive_tests PRIVATE -static-libstdc++ -static-libgcc)
endif()
add_dependencies(pagewarp_primitive_tests pagewarp_sim)

add_simulator_test(Primitives.OnSimulatedSm90 90 pagewarp_primitive_tests --gtest_filter=-Nvrtc.*)
add_simulator_test(Primitives.OnSimulatedSm86 86 pagewarp_primitive_tests
                   --gtest_filter=Portable.*:Mixed.*:Convert.*/AsTheDevice)
add_test(NAME Primitives.CompileWithNvrtc COMMAND pagewarp_primitive_tests --gtest_filter=Nvrtc.*)
set_tests_properties(Primitives.CompileWithNvrtc PROPERTIES
  ENVIRONMENT PAGEWARP_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache
  SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")

# Proof that the simulator can fail: kernels with one mistake each, and calls that break a rule.
include(../../primitives/embed_program.cmake)

add_executable(pagewarp_sim_tests driver_test.cc mistakes_test.cc)
embed_program(pagewarp_sim_tests mistakes_program kernels/mistakes.h kernels/mistakes.cuh)
target_include_directories(pagewarp_sim_tests PRIVATE ../..)
target_link_libraries(pagewarp_sim_tests PRIVATE pagewarp GTest::gmock_main Threads::Threads)
target_compile_options(pagewarp_sim_tests PRIVATE -O0 -Wno-psabi)
add_dependencies(pagewarp_sim_tests pagewarp_sim)

add_simulator_test(Simulator.CatchesMistakes 90 pagewarp_sim_tests)

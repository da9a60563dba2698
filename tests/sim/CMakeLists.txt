#libpagewarp_sim.so : a CUDA driver and an NVRTC that run kernels on the CPU(docs / simulator.md).
include(CheckCXXCompilerFlag)

#How the simulator compiles a kernel.Kernels are to include no standard header, as under NVRTC.
# Most run only a few times, so the time that -Og saves in compiling outweighs its slower code.
set(kernel_flags -std=c++20 -Og -fPIC -shared -pipe -nostdinc -fvisibility=hidden -fno-exceptions
                 -fasynchronous-unwind-tables -fno-strict-aliasing -ffp-contract=off -fno-math-errno
                 -Werror=return-type)
check_cxx_compiler_flag(-ftrivial-auto-var-init=pattern PAGEWARP_HAS_AUTO_VAR_INIT)
if(PAGEWARP_HAS_AUTO_VAR_INIT)
  list(APPEND kernel_flags -ftrivial-auto-var-init=pattern)
endif()
string(REGEX MATCHALL "-f(no-)?sanitize[^ ]*" sanitizer_flags "${CMAKE_CXX_FLAGS}")
if(sanitizer_flags)
  list(APPEND kernel_flags ${sanitizer_flags} -g1)
endif()
list(JOIN kernel_flags "\", \"" quoted_kernel_flags)

#Kernels see a copy of the model, which changes only together with its version.
set(model_folder ${CMAKE_CURRENT_BINARY_DIR}/model)
file(GLOB_RECURSE model_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/model model/*)
set(model_state "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} ${kernel_flags}")
foreach(name IN LISTS model_files)
  configure_file(model/${name} ${model_folder}/${name} COPYONLY)
  file(SHA256 ${model_folder}/${name} digest)
  string(APPEND model_state " ${name} ${digest}")
endforeach()
string(SHA256 model_digest "${model_state}")
string(SUBSTRING ${model_digest} 0 7 model_version)
configure_file(cuda/build_config.h.in build_config.h @ONLY)

file(GLOB simulator_sources CONFIGURE_DEPENDS cuda/*.cc instructions/*.cc machine/*.cc)
add_library(pagewarp_sim SHARED ${simulator_sources})
target_include_directories(pagewarp_sim PRIVATE . model ${CMAKE_CURRENT_BINARY_DIR}
                                                ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(pagewarp_sim PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(pagewarp_sim PRIVATE -O2 -fno-semantic-interposition)
# As one unit it compiles sooner, and the checks are inlined into the instructions.
set_target_properties(pagewarp_sim PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON
                                              UNITY_BUILD_BATCH_SIZE 0)
# The fibers' switch does not keep a shadow stack, so the library must not claim to.
check_cxx_compiler_flag(-fcf-protection=none PAGEWARP_HAS_CF_PROTECTION)
if(PAGEWARP_HAS_CF_PROTECTION)
  target_compile_options(pagewarp_sim PRIVATE -fcf-protection=none)
endif()

# add_simulator_test(NAME ARCH COMMAND...) runs a command on simulated GPUs of that architecture.
function(add_simulator_test name arch)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_property(TEST ${name} PROPERTY ENVIRONMENT
    PAGEWARP_DRIVER_LIBRARY=$<TARGET_FILE:pagewarp_sim>
    PAGEWARP_NVRTC_LIBRARY=$<TARGET_FILE:pagewarp_sim>
    PAGEWARP_CACHE_DIR=$<TARGET_FILE_DIR:pagewarp_sim>/cache
    PAGEWARP_SIM_ARCH=${arch}
    PAGEWARP_REQUIRE_GPU=1)
  set_property(TEST ${name} PROPERTY TIMEOUT 600)
endfunction()

add_subdirectory(tests)

# The shared library that the Python package loads. It uses no Python API, only Apache TVM FFI's.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
                OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
add_library(pagewarp_ffi MODULE ${binding_sources})
target_link_libraries(pagewarp_ffi PRIVATE pagewarp::pagewarp tvm_ffi::shared)
target_precompile_headers(pagewarp_ffi PRIVATE ${common_headers} <tvm/ffi/container/array.h>
                                               <tvm/ffi/function.h>)
set_target_properties(pagewarp_ffi PROPERTIES CXX_VISIBILITY_PRESET hidden
                                              VISIBILITY_INLINES_HIDDEN ON)

if(SKBUILD)
  install(TARGETS pagewarp_ffi LIBRARY DESTINATION pagewarp)
endif()

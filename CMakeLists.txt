cmake_minimum_required(VERSION 3.25)
project(pagewarp VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "GPU kernels for serving large language models")

option(PAGEWARP_BUILD_TESTS "Build the C++ tests and the simulator (needs GoogleTest)" OFF)
option(PAGEWARP_BUILD_EXAMPLES "Build the C++ examples" OFF)
option(PAGEWARP_BUILD_BINDINGS "Build the library that Python loads (needs apache-tvm-ffi)" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()
# Designated initialisers leave fields out on purpose.
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
                    -Wnon-virtual-dtor -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # GCC 12 gives it falsely for "text" + std::string.
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cc)
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     src/*.h src/*.cuh)
list(FILTER kernel_files INCLUDE REGEX "^(device|[^/]+/kernels)/")
list(TRANSFORM kernel_files PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE kernel_paths)
set(embedded_source ${PROJECT_BINARY_DIR}/generated/embedded_files.cc)
add_custom_command(
  OUTPUT ${embedded_source}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DFILES=${kernel_files}"
          -DOUTPUT=${embedded_source} -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_paths} cmake/embed.cmake
  COMMENT "Embedding kernel sources"
  VERBATIM)

add_library(pagewarp STATIC ${host_sources} ${embedded_source})
add_library(pagewarp::pagewarp ALIAS pagewarp)
set_target_properties(pagewarp PROPERTIES POSITION_INDEPENDENT_CODE ON
                                          CXX_VISIBILITY_PRESET hidden)
target_compile_features(pagewarp PUBLIC cxx_std_20)
# Tests and bindings in this tree see src/ too; an installed copy has only the public headers.
target_include_directories(pagewarp PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(pagewarp PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Parsing these is over a third of the time that most sources take.
set(common_headers <algorithm> <array> <bit> <cmath> <functional> <map> <memory> <mutex> <optional>
                   <span> <stdexcept> <string> <vector>)
target_precompile_headers(pagewarp PRIVATE ${common_headers})

# A wheel holds the bindings alone.
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(PAGEWARP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(PAGEWARP_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(PAGEWARP_BUILD_BINDINGS)
  add_subdirectory(bindings)
endif()

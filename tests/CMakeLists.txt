# Some systems package GoogleTest without GoogleMock, so the search is for the latter.
find_path(PAGEWARP_GMOCK_HEADERS gmock/gmock.h)
if(PAGEWARP_GMOCK_HEADERS)
  find_package(GTest REQUIRED)
else()
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest SYSTEM
    URL https://github.com/google/googletest/archive/refs/tags/v1.17.0.tar.gz)
  FetchContent_MakeAvailable(googletest)
  foreach(library IN ITEMS gtest gtest_main gmock gmock_main)
    target_compile_options(${library} PRIVATE -w)
  endforeach()
endif()
include(GoogleTest)

add_subdirectory(sim)
add_subdirectory(runtime)
add_subdirectory(primitives)

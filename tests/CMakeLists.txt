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

# Every folder that has a list file is built, so none can be left out. Others use the simulator.
file(GLOB list_files CONFIGURE_DEPENDS */CMakeLists.txt)
list(TRANSFORM list_files REPLACE "/CMakeLists.txt$" "" OUTPUT_VARIABLE folders)
list(PREPEND folders ${CMAKE_CURRENT_SOURCE_DIR}/sim)
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()

find_package(GTest REQUIRED)
include(GoogleTest)

foreach(folder IN ITEMS sim runtime primitives attention)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(sim)
add_subdirectory(runtime)
add_subdirectory(primitives)

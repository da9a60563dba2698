# Builds inside pagewarp's tree (-DPAGEWARP_BUILD_EXAMPLES=ON), or alone against an installed copy.
cmake_minimum_required(VERSION 3.25)
project(pagewarp_examples LANGUAGES CXX)

if(NOT TARGET pagewarp::pagewarp)
  find_package(pagewarp CONFIG REQUIRED)
endif()

add_executable(attention_example attention.cc)
target_link_libraries(attention_example PRIVATE pagewarp::pagewarp)

# pagewarp needs no toolkit. The example uses it to allocate GPU memory, as an engine would.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart_static)
  target_link_libraries(attention_example PRIVATE CUDA::cudart_static)
  target_compile_definitions(attention_example PRIVATE EXAMPLE_HAS_CUDA)
endif()

add_test(NAME example.attention COMMAND attention_example)

# embed_program(TARGET NAME FILE...) gives TARGET the header NAME.inc: one string literal that joins
# the files, for KernelSource::text. Their includes of each other are blanked, since NVRTC is handed
# only the library's own headers.
function(embed_program target name)
  set(program "")
  foreach(path IN LISTS ARGN)
    file(READ ${path} text)
    string(REGEX REPLACE "#pragma once|#include \"kernels/[^\"]*\"" "" text "${text}")
    string(APPEND program "#line 1 \"${path}\"\n${text}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"program(@program@)program\"\n" @ONLY)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

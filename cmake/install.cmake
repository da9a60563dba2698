# Installs the library, its public headers and the package that find_package(pagewarp) reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/pagewarp)
install(TARGETS pagewarp EXPORT pagewarp-targets COMPONENT development)
install(DIRECTORY include/pagewarp TYPE INCLUDE COMPONENT development)
install(EXPORT pagewarp-targets NAMESPACE pagewarp:: DESTINATION ${package_dir}
        COMPONENT development)
write_basic_package_version_file(pagewarp-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/pagewarp-config.cmake ${PROJECT_BINARY_DIR}/pagewarp-config-version.cmake
        DESTINATION ${package_dir} COMPONENT development)

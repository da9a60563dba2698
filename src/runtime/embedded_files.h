// The files under src/device/ and src/*/kernels/, as they were when the library was built.
#pragma once

#include <span>
#include <string_view>

namespace pagewarp {

struct EmbeddedFile {
  std::string_view name;  ///< Its path under src/, by which kernels include it.
  std::string_view text;
};

std::span<const EmbeddedFile> embedded_files();

}  // namespace pagewarp

// The source text of a kernel that is specialised by its family's `Config`.
#pragma once

#include <string>

#include "device/types.h"

namespace pagewarp {

// One designated initialiser of a config, with its comma.

inline std::string field(const std::string& name, int value) {
  return "." + name + " = " + std::to_string(value) + ", ";
}

inline std::string field(const std::string& name, bool value) {
  return "." + name + (value ? " = true, " : " = false, ");
}

inline std::string field(const std::string& name, Element value) {
  return "." + name + " = Element(" + std::to_string(static_cast<int>(value)) + "), ";
}

/// Defines `kConfig`, whose type is in the family's kernels/problem.h, then includes `file`.
inline std::string configured_text(const std::string& family, const std::string& fields,
                                   const std::string& file) {
  const std::string include = "#include \"" + family + "/kernels/";
  return include + "problem.h\"\nnamespace pagewarp::" + family + " {\nconstexpr Config kConfig{" +
         fields + "};\n}\n" + include + file + "\"\n";
}

}  // namespace pagewarp

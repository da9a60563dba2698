// The source text of a kernel that is specialised by its family's `Config`.
#pragma once

#include <string>
#include <string_view>

#include "device/types.h"

namespace pagewarp {

// A value as C++ source.

inline std::string literal(int value) { return std::to_string(value); }
inline std::string literal(u32 value) { return std::to_string(value); }
inline std::string literal(bool value) { return value ? "true" : "false"; }
inline std::string literal(Element type) {
  return "Element(" + literal(static_cast<int>(type)) + ")";
}

/// One designated initialiser of a config, with its comma.
template <class T>
std::string field(std::string_view name, T value) {
  return std::string(".").append(name).append(" = ").append(literal(value)).append(", ");
}

/// The same for an enumerator of the type that the source calls `type`.
template <class Enum>
std::string field(std::string_view name, std::string_view type, Enum value) {
  return std::string(".").append(name).append(" = ").append(type) + "(" +
         literal(static_cast<int>(value)) + "), ";
}

/// Defines `kConfig`, whose type is in the family's kernels/problem.h, then includes `file`.
inline std::string configured_text(const std::string& family, const std::string& fields,
                                   const std::string& file) {
  const std::string include = "#include \"" + family + "/kernels/";
  return include + "problem.h\"\nnamespace pagewarp::" + family + " {\nconstexpr Config kConfig{" +
         fields + "};\n}\n" + include + file + "\"\n";
}

}  // namespace pagewarp

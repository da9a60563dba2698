// Settings from the environment.
#pragma once

#include <cstdlib>
#include <string>

namespace pagewarp {

/// The variable's value now. An unset variable and an empty one mean the same.
inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace pagewarp

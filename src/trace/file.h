// The file that PAGEWARP_TRACE names. docs/trace.md has its format.
#pragma once

#include <string>

namespace pagewarp::trace {

/// The variable as an absolute path, or empty if it is not set. It is read once.
const std::string& path();

inline bool enabled() {
  static const bool is_set = !path().empty();
  return is_set;
}

/// Appends a line with these two lists of JSON members, unless this process has written it already
/// or has used up its share. `kind` has all that chooses a kernel. `version` is the first
/// of the format that has such a line, so that older readers open whatever they can.
///
/// Throws Error if the file cannot be written, and does nothing from then on.
void write(const std::string& kind, const std::string& sizes, int version = 1);

}  // namespace pagewarp::trace

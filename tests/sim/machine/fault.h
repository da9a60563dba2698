// How the simulator says that a kernel or a driver call broke a rule.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "sim/calls.h"

namespace pagewarp::sim {

class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline std::string hex(u64 value) {
  std::array<char, 16> digits{};
  char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr;
  return "0x" + std::string(digits.data(), end);
}

inline std::string hex(const void* address) {
  return hex(reinterpret_cast<std::uintptr_t>(address));
}

template <class T>
void append(std::string& out, const T& part) {
  if constexpr (std::is_integral_v<T>) {
    out += std::to_string(part);
  } else if constexpr (std::is_same_v<T, Site>) {
    out.append(part.file).append(":").append(std::to_string(part.line));
  } else {
    out += part;
  }
}

/// Joins strings, integers and sites.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string out;
  (append(out, parts), ...);
  return out;
}

/// Callers further up add the kernel, the block, the thread and the line.
template <class... Parts>
// NOLINTNEXTLINE(performance-unnecessary-value-param): references would pin hot values in memory.
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  throw Fault(text(parts...));
}

}  // namespace pagewarp::sim

#include "runtime/tuning.h"

#include <charconv>
#include <cstdlib>
#include <sstream>
#include <system_error>

#include "pagewarp/error.h"

namespace pagewarp {

Tuning::Tuning() {
  const char* text = std::getenv("PAGEWARP_TUNE");
  if (text == nullptr) return;
  std::istringstream entries(text);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const std::size_t equals = entry.find('=');
    const char* end = entry.data() + entry.size();
    int value = 0;
    const auto parsed = std::from_chars(entry.data() + (equals + 1), end, value);
    if (equals == std::string::npos || parsed.ec != std::errc{} || parsed.ptr != end) {
      throw ValueError("PAGEWARP_TUNE has '" + entry + "'; each entry must be kernel.field=number");
    }
    values_[entry.substr(0, equals)] = value;
  }
}

std::optional<int> Tuning::take(std::string_view kernel, std::string_view field) {
  if (values_.empty()) return std::nullopt;
  const auto node = values_.extract(std::string(kernel) + "." + std::string(field));
  return node ? std::optional(node.mapped()) : std::nullopt;
}

void Tuning::refuse_unused() const {
  if (values_.empty()) return;
  throw ValueError("PAGEWARP_TUNE has '" + values_.begin()->first +
                   "', which is no kernel's field");
}

}  // namespace pagewarp

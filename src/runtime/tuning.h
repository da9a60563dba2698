// Overrides of a kernel choice from PAGEWARP_TUNE, so that one process can time many variants.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace pagewarp {

class Tuning {
 public:
  /// Reads the variable as it is now: "kernel.field=number", separated by commas.
  /// Throws ValueError unless tuning.cc lists each field, and its value is in its range.
  Tuning();

  [[nodiscard]] std::optional<int> take(std::string_view kernel, std::string_view field) const;

 private:
  std::map<std::string, int, std::less<>> values_;
};

}  // namespace pagewarp

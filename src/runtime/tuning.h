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
  Tuning();

  /// Throws ValueError unless tuning.cc lists the field, and the value is in its range.
  std::optional<int> take(std::string_view kernel, std::string_view field);

  /// Throws ValueError if an override was never taken, as a misspelt one would be.
  void refuse_unused() const;

 private:
  std::map<std::string, int, std::less<>> values_;
};

}  // namespace pagewarp

// The options of an attention run, as python/pagewarp/_options.py passes them.
#pragma once

#include <vector>

#include "arguments.h"
#include "pagewarp/attention_options.h"

namespace pagewarp::bindings {

/// Reads the last arguments of a call: `causal`, `scale` and `layout`, then perhaps a string of
/// further names with commas between them, and one value for each name.
class RunOptions {
 public:
  explicit RunOptions(Arguments& in);
  RunOptions(const RunOptions&) = delete;
  RunOptions& operator=(const RunOptions&) = delete;

  /// It points into this object and into the call's arguments.
  [[nodiscard]] const AttentionOptions& get() const { return options_; }

 private:
  AttentionOptions options_;
  std::vector<VariantArgument> variant_arguments_;
};

}  // namespace pagewarp::bindings

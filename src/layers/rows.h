// The checks of tensors whose rows may have any width and any alignment.
#pragma once

#include "attention/kernels/problem.h"
#include "core/checks.h"
#include "device/span.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp::layers {

/// Turns tensors of [tokens, width] or [tokens, heads, width], whose shapes have been checked, into
/// rows, and notes the longest run of columns in which all of them can move.
class RowChecker {
 public:
  explicit RowChecker(const Checker& check) : check_(check) {}

  attn::HeadRows input(const char* name, const TensorView& tensor);
  attn::HeadRows output(const char* name, const TensorView& tensor);

  /// An output that starts where its input does is that very tensor.
  void in_place_or_apart(const char* name, const TensorView& output, const char* input_name,
                         const TensorView& input) const;

  [[nodiscard]] int run() const { return run_; }

 private:
  const Checker& check_;
  int run_ = kSpanColumns;
};

/// Checks the scale of a whole output, and returns the address of its tensor's element, or null.
const float* check_output_scale(const Checker& check, const char* name, const Scale& scale,
                                const char* output_name, const TensorView& output);

}  // namespace pagewarp::layers

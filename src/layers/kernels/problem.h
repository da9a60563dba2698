// One norm, gate or quantiser, as the kernel and the CPU see it once it has been checked.
#pragma once

#include "attention/kernels/problem.h"
#include "device/span.h"
#include "device/types.h"

namespace pagewarp::layers {

constexpr int kMaxRows = 1 << 30;
constexpr int kMaxWidth = 1 << 24;
constexpr i64 kMaxElements = i64{1} << 38;
constexpr int kGroupColumns = 128;

enum class Operation : int { kRmsNorm, kLayerNorm, kSilu, kGelu, kGeluTanh, kCopy };

/// How results are stored. kPlain is the type of the input.
enum class Format : int { kPlain, kE4M3, kE5M2, kInt8 };

/// Where scales come from. kTensor only finds the scale; a launch with kGiven then applies it.
enum class Scaling : int { kGiven, kRow, kGroup, kTensor };

/// The magnitude that a computed scale takes the largest one to.
constexpr float largest_of(Format format) {
  if (format == Format::kInt8) return 127;
  return format == Format::kE4M3 ? 448 : 57344;
}

struct Config {
  Operation operation;
  Element type;
  int width;  ///< Of the output.
  int run;    ///< The adjacent columns that every tensor can move together.
  Format format;
  Scaling scaling;
  bool residual;
  int weights;  ///< 0, 1, or 2 with a bias.
  Element weight_type;

  [[nodiscard]] constexpr bool is_norm() const { return operation <= Operation::kLayerNorm; }
  [[nodiscard]] constexpr bool is_gate() const {
    return !is_norm() && operation != Operation::kCopy;
  }
  [[nodiscard]] constexpr bool has_second() const { return residual || is_gate(); }

  /// The adjacent columns that a lane takes. They fix the order of a norm's sums, so there they
  /// must not depend on strides, of which a lone row has none.
  [[nodiscard]] constexpr int lane_run() const { return is_norm() ? run_dividing(width) : run; }

  [[nodiscard]] constexpr Config with_given_scale() const {
    Config config = *this;
    config.scaling = Scaling::kGiven;
    return config;
  }

  friend constexpr bool operator==(const Config&, const Config&) = default;
};

struct Problem {
  int rows;  ///< Tokens times heads.
  Divisor heads;
  attn::HeadRows x;
  attn::HeadRows second;  ///< The residual, or the second halves of a gate's rows.
  attn::HeadRows weight;
  attn::HeadRows out;
  float eps;
  float weight_offset;
  attn::HeadRows bias;
  attn::HeadRows scales;  ///< Computed ones, or the given one; `data` is null if there are none.
  i64 group_stride;       ///< Between the scales of a row, in bytes.
  float scale;
  bool power_of_two;
};

}  // namespace pagewarp::layers

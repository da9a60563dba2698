// The unit in which kernels move rows of any width. Host and device use the same definition.
#pragma once

#include "device/types.h"

namespace pagewarp {

constexpr int kSpanColumns = 8;

/// A span is one run of adjacent columns, or several shorter ones. This is the longest run, a power
/// of two, that divides `columns`.
constexpr int run_dividing(i64 columns) {
  const i64 bits = columns | kSpanColumns;
  return static_cast<int>(bits & -bits);
}

/// The most bytes that one instruction moves.
constexpr int kWidestAccess = 16;

/// What the address of a run must be a multiple of.
constexpr int run_alignment(int run_columns, int element_bytes) {
  return lesser(run_columns * element_bytes, kWidestAccess);
}

}  // namespace pagewarp

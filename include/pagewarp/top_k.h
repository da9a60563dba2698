// The exact k largest entries of each row.
//
// NaN ranks below every number, -inf included, and -0 equals +0. Each row's picks are listed by
// rising column, so the same input always gives the same output.
#pragma once

#include <cstdint>

#include "pagewarp/error.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// Which of several equal entries are picked when only some of them fit.
enum class TieBreak : std::uint8_t { kLowerIndex, kHigherIndex };

/// Turns pick x of row i into a slot of a paged cache. With r = `rows[i]` and s = `starts[i]`, it
/// is `pages[r, s + x / page_size] * page_size + x % page_size`. A pick that has no entry, or a
/// negative one, or whose slot does not fit in `indices`, gives -1 and sets kStatusBadPageId.
struct SlotTable {
  TensorView pages;  ///< int32 [any, any]
  int page_size = 1;
  TensorView rows;    ///< Optional: int32 [rows]; i if not given
  TensorView starts;  ///< Optional: int32 [rows]; 0 if not given
};

/// Row i is the `lengths[i]` scores from column `starts[i]`, and a pick counts from that column. A
/// length of 0 or less is empty. A row that reaches outside `scores` is cut to it, and sets
/// kStatusBadKvLength. Last axes have stride 1. There are at most 2^28 columns, and k is from 1 to
/// 2^28.
struct TopKTensors {
  TensorView scores;   ///< kFloat32, kFloat16 or kBFloat16 [rows, columns]
  TensorView lengths;  ///< Optional: int32 [rows]; to the last column if not given
  TensorView starts;   ///< Optional: int32 [rows]; 0 if not given
  /// int32 or int64 [rows, k]: the picks, after `table` or `offsets`. A short row ends in -1s.
  TensorView indices;
  TensorView values;  ///< Optional: [rows, k], of the type of `scores`; -inf where there is no pick
  TensorView raw_indices;  ///< Optional: int32 [rows, k], the picks before `table` or `offsets`
  SlotTable table;         ///< Optional
  TensorView offsets;      ///< Optional, instead of `table`: int32 [rows], added to a row's picks
  TensorView status;       ///< Optional: one int32, in which faults set their bits
};

/// On a GPU it only enqueues a kernel.
void top_k(const TopKTensors& tensors, TieBreak ties = TieBreak::kLowerIndex,
           Stream stream = nullptr);

}  // namespace pagewarp

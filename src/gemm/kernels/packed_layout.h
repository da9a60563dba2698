// Where each weight lies in version 1 of the packed form. Stored weights depend on all of it.
//
// A record holds a slab of 64 channels by 128 of depth: codes, then scales, then any zero points.
// A slab's records are adjacent, so that one copy fetches a step of any size.
#pragma once

#include "device/types.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

constexpr int kSlabChannels = 64;
constexpr int kRecordDepth = 128;
/// 16 bytes for each of the 128 threads that multiply a slab.
constexpr int kChunkBytes = 2048;

struct RecordLayout {
  Weights weights;
  int group;  ///< 32, 64 or 128; 0 if records have no scales.
  bool zero_points;

  static constexpr RecordLayout of(const Form& form) {
    return {form.weights, form.group, form.zero_points};
  }

  [[nodiscard]] constexpr int bits() const {
    return weights == Weights::kInt4 || weights == Weights::kSparseInt4 ? 4 : 8;
  }
  [[nodiscard]] constexpr bool sparse() const {
    return weights == Weights::kSparseFp8 || weights == Weights::kSparseInt4;
  }
  [[nodiscard]] constexpr int groups() const { return group == 0 ? 0 : kRecordDepth / group; }

  // Offsets in a record. Only a sparse one has positions; see sparse_layout.h.
  [[nodiscard]] constexpr int positions() const {
    return kSlabChannels * kRecordDepth * bits() / (sparse() ? 16 : 8);
  }
  [[nodiscard]] constexpr int scales() const {
    return positions() + (sparse() ? kSlabChannels * kRecordDepth / 8 : 0);
  }
  [[nodiscard]] constexpr int zeros() const { return scales() + (groups() * kSlabChannels * 2); }
  [[nodiscard]] constexpr int bytes() const {
    return zeros() + (zero_points ? groups() * kSlabChannels : 0);
  }

  [[nodiscard]] constexpr i64 slab_bytes(int depth) const {
    return i64{ceil_div(depth, kRecordDepth)} * bytes();
  }

  /// A row's place among the scales or zero points. A thread's two rows, 8 apart, are adjacent.
  static constexpr int term_index(int group_index, int row) {
    return (group_index * kSlabChannels) + (row & 48) + ((row & 7) * 2) + ((row >> 3) & 1);
  }

  /// The first bit of a dense code. A thread has its A operands in order, 16 of depth at a time.
  /// The two codes of an operand's register are 16 bits apart, so one mask takes out both.
  [[nodiscard]] constexpr int code_bit(int row, int column) const {
    const int thread = ((row >> 4) * 32) + ((row & 7) * 4) + ((column >> 1) & 3);
    const int pair = ((column >> 3) * 2) + ((row >> 3) & 1);
    const int word = pair * bits() / 16;
    const int byte = ((word / 4) * kChunkBytes) + (thread * 16) + ((word % 4) * 4);
    return (byte * 8) + ((column & 1) * 16) + (pair * bits() % 16);
  }
};

}  // namespace pagewarp::gemm

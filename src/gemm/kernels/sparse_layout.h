// Where each weight of a 2:4 sparse record lies. Stored weights depend on all of it.
//
// A run is four adjacent columns of a row. A record has two survivors of each run, in the order of
// their columns, and then a nibble for each run: the first survivor's place in it, plus four times
// the second's. 4-bit survivors lie as the first 64 columns of a dense record do.
#pragma once

#include "device/types.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/problem.h"

namespace pagewarp::gemm {

constexpr int kRecordRuns = kRecordDepth / 4;

/// From one column of 16 FP8 survivors to the next.
constexpr int kSurvivorColumnBytes = kSlabChannels * 16;

/// FP8 survivors lie as wgmma reads an operand that is not swizzled.
constexpr int fp8_survivor_byte(int row, int survivor) {
  return ((survivor >> 4) * kSurvivorColumnBytes) + (row * 16) + (survivor & 15);
}

/// The first bit of a run's nibble, counted from `RecordLayout::positions`. Each of a slab's 128
/// threads has one word for each 64 of the depth, as the sparse instructions take it.
constexpr int position_bit(Weights weights, int row, int run) {
  const bool fp8 = weights == Weights::kSparseFp8;
  const int lower_row = (row >> 3) & 1;
  const int place = (2 * ((run >> 3) & 1)) + (fp8 ? lower_row : (run >> 2) & 1);
  const int nibble = fp8 ? run & 7 : (4 * lower_row) + (run & 3);
  const int thread = ((row >> 4) * 32) + ((row & 7) * 4) + place;
  return (thread * 64) + ((run >> 4) * 32) + (nibble * 4);
}

}  // namespace pagewarp::gemm

// A 2:4 sparse A, whose survivors are the columns of the dense tests' A.
#pragma once

#include <array>

#include "primitives/fixture.h"

namespace pagewarp::test {

/// The nibble of a row's `run`th four columns.
inline u32 kept_pair(int row, int run) {
  return std::array{
      0x4U, 0x8U, 0xCU, 0x9U, 0xDU, 0xEU}[(scrambled(7000 + (row * 64) + run) >> 16) % 6];
}

/// A thread's positions for the `step`th 32 bytes of survivors. Unselected lanes give other ones.
inline u32 positions_word(const Format& format, int thread, int step, int selector) {
  const int place = thread % 4;
  if (!is_fp8(format.type) && place / 2 != selector) return 0x9E9E9E9E;
  u32 word = 0;
  for (int i = 0; i < 8; ++i) {
    const u32 pair =
        is_fp8(format.type)
            ? kept_pair(fragment_row(thread, place % 2), (16 * step) + (8 * (place / 2)) + i)
            : kept_pair(fragment_row(thread, i / 4), (8 * step) + (4 * (place % 2)) + (i % 4));
    word |= pair << (4 * i);
  }
  return word;
}

/// What accumulator register `i` gains from the first `survivors` of its row.
inline int sparse_product_at(int thread, int i, int survivors) {
  const int row = fragment_row(thread, i / 2 % 2);
  int sum = 0;
  for (int s = 0; s < survivors; ++s) {
    const int k = (4 * (s / 2)) + static_cast<int>(kept_pair(row, s / 2) >> (2 * (s % 2)) & 3);
    sum += a_value(row, s) * b_value(fragment_column(thread, i), k);
  }
  return sum;
}

}  // namespace pagewarp::test

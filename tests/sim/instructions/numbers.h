// The operands of the integer and the sparse products, number by number.
#pragma once

#include <bit>

#include "instructions/fragments.h"
#include "machine/fault.h"

namespace pagewarp::sim {

/// Reads the numbers in a unit of 16 bits, of which there are one or two.
class NumberReader {
 public:
  NumberReader(Element type, bool integers)
      : values_(values_of(type)), integers_(integers), per_unit_(is_fp8(type) ? 2 : 1) {}

  [[nodiscard]] int per_unit() const { return per_unit_; }

  float operator()(u32 unit, int index) const {
    if (per_unit_ == 1) return values_[unit & 0xFFFF];
    const auto byte = static_cast<u8>(unit >> (8 * index));
    return integers_ ? static_cast<float>(std::bit_cast<signed char>(byte)) : values_[byte];
  }

 private:
  const float* values_;
  bool integers_;
  int per_unit_;
};

/// Unit `k` of a row of a warp's 16x16 A. `registers_of(lane)` gives a lane's four.
template <class RegistersOf>
u32 unit_in_registers(const RegistersOf& registers_of, int row, int k) {
  return registers_of((4 * (row % 8)) + (k / 2 % 4))[(row / 8) + (2 * (k / 8))] >> (16 *(k % 2));
}

/// The column of a row's `survivor`th number. `positions_of(lane)` gives a lane's metadata.
template <class PositionsOf>
int column_of_survivor(const PositionsOf& positions_of, int per_unit, int selector, int row,
                       int survivor) {
  const int run = survivor / 2;
  const int place = per_unit == 1 ? (2 * selector) + (run / 4) : (row / 8) + (2 * (run / 8));
  const int nibble = per_unit == 1 ? (4 * (row / 8)) + (run % 4) : run % 8;
  const u32 pair = positions_of((4 * (row % 8)) + place) >> (4 * nibble) & 0xF;
  if ((pair & 3) >= pair >> 2) {
    fail("the positions of row ", row, ", columns ", 4 * run, " to ", (4 * run) + 3, " are ",
         hex(pair), ", which do not ascend");
  }
  return (4 * run) + static_cast<int>(pair >> (2 * (survivor % 2)) & 3);
}

/// Where a lane's accumulator keeps a column of one of its two rows of a warp's 16.
constexpr int sum_index(int row, int column) {
  return (4 * (column / 8)) + (2 * (row / 8)) + (column % 2);
}

constexpr int sum_lane(int row, int column) { return (4 * (row % 8)) + (column / 2 % 4); }

inline void add_wrapping(int& total, int sum) {
  total = static_cast<int>(static_cast<u32>(total) + static_cast<u32>(sum));
}

}  // namespace pagewarp::sim

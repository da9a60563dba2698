// What the packers of 2:4 sparse weights share.
#pragma once

#include <bit>
#include <cstring>
#include <string>

#include "core/checks.h"
#include "core/threads.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/sparse_layout.h"
#include "packed/header.h"
#include "pagewarp/packed.h"

namespace pagewarp::packed {

/// Four adjacent columns of one channel.
struct Run {
  int channel;
  int column;

  [[nodiscard]] int row() const { return channel % gemm::kSlabChannels; }
  [[nodiscard]] int index() const { return column % gemm::kRecordDepth / 4; }

  [[nodiscard]] std::string place() const {
    return "channel " + std::to_string(channel) + ", columns " + std::to_string(column) + " to " +
           std::to_string(column + 3);
  }
};

/// The places of a run's two survivors, in ascending order.
struct KeptPair {
  int first;
  int second;
};

/// Bit i of `needed` is set if place i is not zero. The first of the others make up the two.
inline KeptPair keep_two(const Checker& check, Run run, u32 needed) {
  if (std::popcount(needed) > 2) {
    check.fail("weights has " + std::to_string(std::popcount(needed)) + " non-zeros at " +
               run.place() + "; 2:4 weights may have at most 2 there");
  }
  while (std::popcount(needed) < 2) needed |= needed + 1;
  return {std::countr_zero(needed), 31 - std::countl_zero(needed)};
}

/// `pack_run(run, record)` puts a run's survivors in a record that starts as zeros, and returns
/// their places. Padding keeps the first two places, since the tensor cores need valid ones.
template <class PackRun>
void pack_sparse_record(const PackedInfo& info, Run first, u8* record, const PackRun& pack_run) {
  const gemm::RecordLayout layout = record_layout(info);
  std::memset(record, 0, layout.bytes());
  for (int row = 0; row < gemm::kSlabChannels; ++row) {
    for (int index = 0; index < gemm::kRecordRuns; ++index) {
      const Run run{first.channel + row, first.column + (4 * index)};
      const bool inside = run.channel < info.channels && run.column < info.depth;
      const KeptPair kept = inside ? pack_run(run, record) : KeptPair{0, 1};
      const int bit = gemm::position_bit(layout.weights, row, index);
      record[layout.positions() + (bit >> 3)] |=
          static_cast<u8>((kept.first + (4 * kept.second)) << (bit & 7));
    }
  }
}

/// Checks `out`, and writes all of its records and its header. Returns its bytes.
template <class PackRun>
u8* pack_sparse(const Checker& check, const PackedInfo& info, const TensorView& out,
                const PackRun& pack_run) {
  check.tensor("out", out, Device::cpu(), DType::kUInt8, {{"bytes", info.bytes}});
  check.contiguous("out", out);
  auto* const bytes = static_cast<u8*>(out.data);
  const gemm::RecordLayout layout = record_layout(info);
  std::memset(bytes, 0, kPackedHeaderBytes);  // A refusal must not leave weights that open.
  parallel_for(ceil_div(info.channels, gemm::kSlabChannels), [&](i64 slab) {
    u8* record = bytes + kPackedHeaderBytes + (slab * layout.slab_bytes(info.depth));
    for (int column = 0; column < info.depth; column += gemm::kRecordDepth) {
      pack_sparse_record(info, {static_cast<int>(slab) * gemm::kSlabChannels, column}, record,
                         pack_run);
      record += layout.bytes();
    }
  });
  write_header(info, bytes);
  return bytes;
}

}  // namespace pagewarp::packed

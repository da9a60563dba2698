// From a 4-bit checkpoint whose weights are 2:4 to sparse records.
#include <array>
#include <cstring>

#include "packed/checkpoint.h"
#include "packed/header.h"
#include "packed/sparse_records.h"
#include "pagewarp/packed.h"

namespace pagewarp {
namespace packed {
namespace {

constexpr Checker kCheck("pack_sparse_int4");

PackedInfo sparse_info(const CheckpointReader& reader) {
  PackedInfo info = reader.info();
  if (info.kind != PackedKind::kInt4) kCheck.fail("bits is 8; sparse weights must have 4");
  info.kind = PackedKind::kSparseInt4;
  check_description(kCheck, info);
  info.bytes = total_bytes(info);
  return info;
}

/// A weight is zero where its code is its zero point.
KeptPair pack_run(const CheckpointReader& reader, gemm::RecordLayout layout, Run run, u8* record) {
  const int term = gemm::RecordLayout::term_index(4 * run.index() / layout.group, run.row());
  if (run.column % layout.group == 0) {
    const int group = reader.columns().run_groups[run.column / layout.group];
    const u16 scale = reader.scale(0, run.channel, group);
    std::memcpy(&record[layout.scales() + (2 * term)], &scale, sizeof(scale));
    if (layout.zero_points) record[layout.zeros() + term] = reader.zero(0, run.channel, group);
  }
  const u32 zero = layout.zero_points ? record[layout.zeros() + term] : 8;
  std::array<u32, 4> codes{};
  u32 needed = 0;
  for (int i = 0; i < 4; ++i) {
    codes[i] = reader.code(0, run.channel, run.column + i);
    needed |= static_cast<u32>(codes[i] != zero) << i;
  }
  const KeptPair kept = keep_two(kCheck, run, needed);
  for (int survivor = 2 * run.index(); const int place : {kept.first, kept.second}) {
    const int bit = layout.code_bit(run.row(), survivor++);
    record[bit >> 3] |= static_cast<u8>(codes[place] << (bit & 7));
  }
  return kept;
}

}  // namespace
}  // namespace packed

PackedInfo sparse_packed_info(const Checkpoint& checkpoint) {
  return packed::sparse_info(packed::CheckpointReader(packed::kCheck, checkpoint));
}

void pack_sparse_weights(const Checkpoint& checkpoint, const TensorView& out) {
  const packed::CheckpointReader reader(packed::kCheck, checkpoint);
  const PackedInfo info = packed::sparse_info(reader);
  const gemm::RecordLayout layout = packed::record_layout(info);
  packed::pack_sparse(packed::kCheck, info, out, [&](packed::Run run, u8* record) {
    return packed::pack_run(reader, layout, run, record);
  });
}

}  // namespace pagewarp

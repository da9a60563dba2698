// From a checkpoint to 4-bit or 8-bit records.
#include <algorithm>
#include <cstring>

#include "core/threads.h"
#include "packed/checkpoint.h"
#include "packed/header.h"
#include "pagewarp/packed.h"

namespace pagewarp {
namespace packed {
namespace {

using gemm::kRecordDepth;
using gemm::kSlabChannels;
using gemm::RecordLayout;

constexpr Checker kCheck("pack_weights");

/// Writes one row of a record that starts as zeros. Padding has the code of a weight of 0.
void pack_row(const CheckpointReader& reader, RecordLayout layout, int expert, int channel,
              int first_column, u8* record) {
  const Columns& columns = reader.columns();
  const int row = channel % kSlabChannels;
  const int count = std::min(kRecordDepth, static_cast<int>(columns.order.size()) - first_column);
  for (int run = 0; run * layout.group < count; ++run) {
    const int group = columns.run_groups[(first_column / layout.group) + run];
    const int term = RecordLayout::term_index(run, row);
    const u16 scale = reader.scale(expert, channel, group);
    std::memcpy(&record[layout.scales() + (2 * term)], &scale, 2);
    u32 zero = 1U << (layout.bits() - 1);
    if (layout.zero_points) {
      zero = record[layout.zeros() + term] = reader.zero(expert, channel, group);
    }
    const u32 padding = std::min(zero, (1U << layout.bits()) - 1);
    for (int i = run * layout.group; i < (run + 1) * layout.group; ++i) {
      const int column = i < count ? columns.order[first_column + i] : -1;
      const u32 code = column < 0 ? padding : reader.code(expert, channel, column);
      const int bit = layout.code_bit(row, i);
      record[bit >> 3] |= static_cast<u8>(code << (bit & 7));
    }
  }
}

void pack_slab(const CheckpointReader& reader, int expert, int slab, u8* out) {
  const PackedInfo& info = reader.info();
  const RecordLayout layout = record_layout(info);
  const int end = std::min((slab + 1) * kSlabChannels, info.channels);
  for (int column = 0; column < stored_depth(info); column += kRecordDepth) {
    std::memset(out, 0, layout.bytes());
    for (int channel = slab * kSlabChannels; channel < end; ++channel) {
      pack_row(reader, layout, expert, channel, column, out);
    }
    out += layout.bytes();
  }
}

}  // namespace
}  // namespace packed

PackedInfo packed_info(const Checkpoint& checkpoint) {
  return packed::CheckpointReader(packed::kCheck, checkpoint).info();
}

void pack_weights(const Checkpoint& checkpoint, const TensorView& out) {
  const packed::CheckpointReader reader(packed::kCheck, checkpoint);
  const PackedInfo& info = reader.info();
  packed::kCheck.tensor("out", out, Device::cpu(), DType::kUInt8, {{"bytes", info.bytes}});
  packed::kCheck.contiguous("out", out);

  auto* const bytes = static_cast<u8*>(out.data);
  const int slabs = ceil_div(info.channels, gemm::kSlabChannels);
  const i64 slab_bytes = packed::expert_bytes(info) / slabs;
  std::memset(bytes, 0, kPackedHeaderBytes);  // A refusal must not leave weights that open.
  parallel_for(i64{slabs} * std::max(info.experts, 1), [&](i64 index) {
    packed::pack_slab(reader, static_cast<int>(index / slabs), static_cast<int>(index % slabs),
                      bytes + kPackedHeaderBytes + (index * slab_bytes));
  });
  std::memcpy(bytes + packed::order_offset(info), reader.columns().order.data(),
              sizeof(int) * info.sorted_depth);
  packed::write_header(info, bytes);
}

}  // namespace pagewarp

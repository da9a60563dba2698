// From FP8 weights that are 2:4, dense or with a bitmask, to sparse records and channel scales.
#include <bit>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "core/element.h"
#include "core/float_formats.h"
#include "packed/header.h"
#include "packed/sparse_records.h"
#include "pagewarp/packed.h"

namespace pagewarp {
namespace packed {
namespace {

constexpr Checker kCheck("pack_sparse_fp8");
constexpr u8 kMagnitude = 0x7F;  ///< Of an e4m3 code. With all of these bits it is NaN.

u8 byte_at(const TensorView& matrix, int row, int column) {
  return static_cast<const u8*>(
      matrix.data)[(row * matrix.strides[0]) + (column * matrix.strides[1])];
}

void check_channel_scales(const TensorView& scales, int channels) {
  const i64 rows = scales.rank == 0 ? 1 : scales.shape[0];
  if (!scales.given() || scales.rank > 2 || (scales.rank == 2 && scales.shape[1] != 1) ||
      (rows != 1 && rows != channels)) {
    kCheck.fail("scales has shape " + shape_string(scales) + "; it must be one value, [channels=" +
                std::to_string(channels) + "] or [channels, 1]");
  }
  kCheck.dtype("scales", scales, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  kCheck.on_device("scales", scales, Device::cpu());
  kCheck.elements("scales", scales);
}

std::vector<float> read_channel_scales(const TensorView& scales, int channels) {
  const i64 stride = scales.rank > 0 && scales.shape[0] > 1 ? scales.strides[0] : 0;
  std::vector<float> values(channels);
  for (int channel = 0; channel < channels; ++channel) {
    widen_row(element_of(scales.dtype),
              static_cast<const u8*>(scales.data) + (channel * stride * dtype_bytes(scales.dtype)),
              1, &values[channel]);
    if (!std::isfinite(values[channel])) {
      kCheck.fail("scales is " + number_string(values[channel]) + " at channel " +
                  std::to_string(channel) + "; it must be finite");
    }
  }
  return values;
}

KeptPair kept_places(const Fp8Checkpoint& checkpoint, Run run) {
  u32 needed = 0;
  if (checkpoint.bitmask.given()) {
    needed = (byte_at(checkpoint.bitmask, run.channel, run.column / 8) >> (run.column % 8)) & 0xFU;
    if (std::popcount(needed) != 2) {
      kCheck.fail("bitmask keeps " + std::to_string(std::popcount(needed)) + " at " + run.place() +
                  "; it must keep exactly 2 there");
    }
  } else {
    for (int i = 0; i < 4; ++i) {
      const u8 code = byte_at(checkpoint.weights, run.channel, run.column + i);
      needed |= static_cast<u32>((code & kMagnitude) != 0) << i;
    }
  }
  return keep_two(kCheck, run, needed);
}

KeptPair pack_run(const Fp8Checkpoint& checkpoint, Run run, u8* record) {
  const KeptPair kept = kept_places(checkpoint, run);
  for (int i = 0; i < 2; ++i) {
    const int place = i == 0 ? kept.first : kept.second;
    const int column = checkpoint.bitmask.given() ? (run.column / 2) + i : run.column + place;
    const u8 code = byte_at(checkpoint.weights, run.channel, column);
    if ((code & kMagnitude) == kMagnitude) {
      kCheck.fail("weights has a NaN at " + run.place() + "; it must be finite");
    }
    record[gemm::fp8_survivor_byte(run.row(), (2 * run.index()) + i)] = code;
  }
  return kept;
}

}  // namespace
}  // namespace packed

PackedInfo sparse_packed_info(const Fp8Checkpoint& checkpoint) {
  using packed::kCheck;
  const TensorView& weights = checkpoint.weights;
  const TensorView& bitmask = checkpoint.bitmask;
  kCheck.tensor("weights", weights, Device::cpu(), DType::kFloat8E4M3, {{"channels"}, {"columns"}});
  kCheck.elements("weights", weights);
  for (const int axis : {0, 1}) {
    kCheck.range("each axis of weights", weights.shape[axis], 1, packed::kMaxSize);
  }
  PackedInfo info{.kind = PackedKind::kSparseFp8,
                  .dtype = DType::kFloat8E4M3,
                  .channels = static_cast<int>(weights.shape[0]),
                  .depth = static_cast<int>(weights.shape[1]) * (bitmask.given() ? 2 : 1)};
  packed::check_description(kCheck, info);
  if (bitmask.given()) {
    kCheck.tensor("bitmask", bitmask, Device::cpu(), DType::kUInt8,
                  {{"channels", info.channels}, {"columns of weights / 4", info.depth / 8}});
    kCheck.elements("bitmask", bitmask);
  }
  packed::check_channel_scales(checkpoint.scales, info.channels);
  info.bytes = packed::total_bytes(info);
  return info;
}

void pack_sparse_weights(const Fp8Checkpoint& checkpoint, const TensorView& out) {
  const PackedInfo info = sparse_packed_info(checkpoint);
  const std::vector<float> scales = packed::read_channel_scales(checkpoint.scales, info.channels);
  u8* const bytes = packed::pack_sparse(
      packed::kCheck, info, out,
      [&](packed::Run run, u8* record) { return packed::pack_run(checkpoint, run, record); });
  std::memcpy(bytes + packed::order_offset(info), scales.data(), sizeof(float) * scales.size());
}

}  // namespace pagewarp

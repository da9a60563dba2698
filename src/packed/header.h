// The container of packed weights: a header, each expert's records, then any order of columns.
#pragma once

#include <cstdint>

#include "core/checks.h"
#include "device/types.h"
#include "gemm/kernels/packed_layout.h"
#include "pagewarp/packed.h"

namespace pagewarp::packed {

constexpr int kMaxExperts = 1 << 12;
constexpr int kMaxSize = 1 << 20;  ///< Of channels and of depth.
constexpr std::int64_t kMaxWeights = std::int64_t{1} << 36;

gemm::RecordLayout record_layout(const PackedInfo& info);

/// The columns that the records hold, before they are padded to whole records.
inline int stored_depth(const PackedInfo& info) {
  return info.sorted_depth == 0 ? info.depth : info.sorted_depth;
}

std::int64_t expert_bytes(const PackedInfo& info);

/// Where the int32 [sorted_depth] starts that names each stored column's own column, or -1.
/// Sparse FP8 weights have their float32 [channels] scales there.
std::int64_t order_offset(const PackedInfo& info);

/// What `info.bytes` must be, given the other members.
std::int64_t total_bytes(const PackedInfo& info);

/// A number of channels or a depth.
void check_size(const Checker& check, const char* name, int size);

/// Experts times channels times the stored depth, each of which has been checked.
void check_weight_count(const Checker& check, const PackedInfo& info);

/// All but `bytes`.
void check_description(const Checker& check, const PackedInfo& info);

void check_info(const Checker& check, const PackedInfo& info);

/// Writes kPackedHeaderBytes.
void write_header(const PackedInfo& info, u8* out);

}  // namespace pagewarp::packed

#include "packed/header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string>

namespace pagewarp::packed {
namespace {

constexpr std::array<char, 8> kMagic{'P', 'W', 'P', 'A', 'C', 'K', 'E', 'D'};
constexpr u32 kVersion = 1;
constexpr u32 kZeroPointsFlag = 1;
/// By their code in a header, less 1.
constexpr std::array kTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3};

struct Header {
  std::array<char, 8> magic;
  u32 version;
  u32 kind;
  u32 type;
  u32 flags;
  int experts;
  int channels;
  int depth;
  int sorted_depth;
  int group;
  u32 spare;
  std::int64_t bytes;
  std::array<u32, 18> reserved;
};
static_assert(sizeof(Header) == kPackedHeaderBytes && std::endian::native == std::endian::little);

void check_sparse_fp8(const Checker& check, const PackedInfo& info) {
  if (info.dtype != DType::kFloat8E4M3 || info.group != 0 || info.zero_points) {
    check.fail("sparse FP8 weights must have dtype float8_e4m3fn, and no groups or zero points");
  }
  if (info.depth % 16 != 0) {
    check.fail("the depth is " + std::to_string(info.depth) +
               "; for FP8 it must be a multiple of 16");
  }
}

void check_kind(const Checker& check, const PackedInfo& info) {
  check.range("the weights' kind", static_cast<int>(info.kind), 1, 4);
  if (record_layout(info).sparse() && (info.experts != 0 || info.sorted_depth != 0)) {
    check.fail(std::string("the weights have ") + (info.experts != 0 ? "experts" : "act-order") +
               "; sparse weights must be one matrix, with its columns in order");
  }
  if (info.kind == PackedKind::kSparseFp8) return check_sparse_fp8(check, info);
  if (info.dtype != DType::kFloat16 && info.dtype != DType::kBFloat16) {
    check.fail(std::string("the weights' dtype is ") + dtype_name(info.dtype) +
               "; it must be float16 or bfloat16");
  }
  if (info.group != 32 && info.group != 64 && info.group != 128) {
    check.fail("the weights' group is " + std::to_string(info.group) +
               "; it must be 32, 64 or 128");
  }
}

void check_known(const Checker& check, const Header& header) {
  if (header.magic != kMagic) {
    check.fail("data does not start with 'PWPACKED'; it must be weights that pagewarp packed");
  }
  if (header.version != kVersion) {
    check.fail("data has format version " + std::to_string(header.version) +
               "; this release reads version " + std::to_string(kVersion));
  }
  check.range("the weights' kind", header.kind, 1, 4);
  check.range("the weights' type code", header.type, 1, kTypes.size());
  if ((header.flags & ~kZeroPointsFlag) != 0 || header.spare != 0 ||
      std::ranges::any_of(header.reserved, [](u32 word) { return word != 0; })) {
    check.fail("the header sets reserved bits; it is damaged, or from a later release");
  }
}

}  // namespace

gemm::RecordLayout record_layout(const PackedInfo& info) {
  constexpr std::array kWeights{gemm::Weights::kInt4, gemm::Weights::kInt8,
                                gemm::Weights::kSparseFp8, gemm::Weights::kSparseInt4};
  return {kWeights.at(static_cast<int>(info.kind) - 1), info.group, info.zero_points};
}

std::int64_t expert_bytes(const PackedInfo& info) {
  return ceil_div(info.channels, gemm::kSlabChannels) *
         record_layout(info).slab_bytes(stored_depth(info));
}

std::int64_t order_offset(const PackedInfo& info) {
  return std::int64_t{kPackedHeaderBytes} + (std::max(info.experts, 1) * expert_bytes(info));
}

std::int64_t total_bytes(const PackedInfo& info) {
  const int words = info.kind == PackedKind::kSparseFp8 ? info.channels : info.sorted_depth;
  return order_offset(info) + (std::int64_t{4} * words);
}

void check_size(const Checker& check, const char* name, int size) {
  check.range(name, size, 8, kMaxSize);
  if (size % 8 != 0) {
    check.fail(std::string(name) + " is " + std::to_string(size) + "; it must be a multiple of 8");
  }
}

void check_weight_count(const Checker& check, const PackedInfo& info) {
  const auto count = std::int64_t{std::max(info.experts, 1)} * info.channels * stored_depth(info);
  check.range("the number of weights", count, 1, kMaxWeights);
}

void check_description(const Checker& check, const PackedInfo& info) {
  check_kind(check, info);
  check.range("the number of experts", info.experts, 0, kMaxExperts);
  check_size(check, "the number of channels", info.channels);
  check_size(check, "the depth", info.depth);
  if (info.sorted_depth != 0) {
    check_size(check, "the sorted depth", info.sorted_depth);
    check.range("the sorted depth", info.sorted_depth, info.depth, kMaxSize);
    if (info.experts != 0) check.fail("the weights have experts and act-order; they may have one");
  }
  check_weight_count(check, info);
}

void check_info(const Checker& check, const PackedInfo& info) {
  check_description(check, info);
  if (info.bytes != total_bytes(info)) {
    check.fail("the weights claim " + std::to_string(info.bytes) + " bytes; their sizes need " +
               std::to_string(total_bytes(info)));
  }
}

void write_header(const PackedInfo& info, u8* out) {
  const Header header{
      .magic = kMagic,
      .version = kVersion,
      .kind = static_cast<u32>(info.kind),
      .type = static_cast<u32>(std::ranges::find(kTypes, info.dtype) - kTypes.begin()) + 1,
      .flags = info.zero_points ? kZeroPointsFlag : 0,
      .experts = info.experts,
      .channels = info.channels,
      .depth = info.depth,
      .sorted_depth = info.sorted_depth,
      .group = info.group,
      .spare = 0,
      .bytes = info.bytes,
      .reserved = {}};
  std::memcpy(out, &header, sizeof(header));
}

}  // namespace pagewarp::packed

pagewarp::PackedInfo pagewarp::read_packed_header(const void* header, std::size_t bytes) {
  constexpr Checker kCheck("PackedWeights");
  if (bytes < kPackedHeaderBytes) {
    kCheck.fail("data has " + std::to_string(bytes) + " bytes; the header alone has " +
                std::to_string(kPackedHeaderBytes));
  }
  if (header == nullptr) kCheck.fail("header is null; it must point to host memory");
  packed::Header fields{};
  std::memcpy(&fields, header, sizeof(fields));
  packed::check_known(kCheck, fields);
  const PackedInfo info{.kind = static_cast<PackedKind>(fields.kind),
                        .dtype = packed::kTypes.at(fields.type - 1),
                        .experts = fields.experts,
                        .channels = fields.channels,
                        .depth = fields.depth,
                        .group = fields.group,
                        .zero_points = fields.flags != 0,
                        .sorted_depth = fields.sorted_depth,
                        .bytes = fields.bytes};
  packed::check_info(kCheck, info);
  if (bytes != static_cast<std::size_t>(info.bytes)) {
    kCheck.fail("data has " + std::to_string(bytes) + " bytes; its header says " +
                std::to_string(info.bytes));
  }
  return info;
}

#include "attention/check_masks.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace pagewarp::attn {
namespace {

std::string shape_of(const char* name, const TensorView& tensor) {
  return name + (" has shape " + shape_string(tensor));
}

i64 mask_stride(const TensorView& mask, int axis) {
  return is_empty(mask) ? 0 : stride_bytes(mask, axis);
}

/// Each method checks one option, and adds it to the problem.
class RequestOptions {
 public:
  RequestOptions(const Checker& check, const AttentionSpec& spec, int requests, Problem& problem)
      : check_(check), spec_(spec), requests_(requests), problem_(problem) {}

  void add_positions(const Positions& positions) {
    if (positions.first_query.given() && positions.queries.given()) {
      check_.fail("positions has both first_query and queries; it may have one of them");
    }
    problem_.positions.first_query = request_ints("positions.first_query", positions.first_query);
    problem_.positions.first_key = request_ints("positions.first_key", positions.first_key);
    if (positions.queries.given()) {
      problem_.positions.queries =
          array<int>("positions.queries", positions.queries, {DType::kInt32}, {tokens()});
    }
  }

  void add_custom_mask(const CustomMask& mask) {
    const char* name = "custom_mask.data";
    const bool packed = mask.data.dtype == DType::kUInt8;
    const bool is_matrix = mask.data.rank == 2 && !packed && !mask.indptr.given();
    if (!is_matrix) check_.shape(name, mask.data, {{packed ? "bytes" : "entries"}});
    check_.dtype(name, mask.data, {DType::kBool, DType::kUInt8});
    check_.on_device(name, mask.data, spec_.device);
    CustomMaskTensors& custom = problem_.masks.custom;
    custom.flags = {static_cast<const u8*>(mask.data.data), packed};
    custom.bytes = check_.contiguous(name, mask.data);
    if (mask.indptr.given()) {
      custom.indptr = array<void>("custom_mask.indptr", mask.indptr, {DType::kInt32, DType::kInt64},
                                  {{"requests + 1"}});
      custom.wide_indptr = mask.indptr.dtype == DType::kInt64;
      cover("custom_mask.indptr", mask.indptr, mask.indptr.shape[0] - 1);
    } else if (requests_ > 1) {
      check_.fail("custom_mask.indptr is not given; a batch of " + std::to_string(requests_) +
                  " requests needs it");
    } else {
      cover(name, mask.data, 1);
    }
    problem_.features |= kCustomMask;
  }

  void add_tree_mask(const TensorView& rows) {
    const u8* data =
        array<u8>("tree_mask", rows, {DType::kBool, DType::kUInt8}, {tokens(), {"width"}});
    const bool packed = rows.dtype == DType::kUInt8;
    const int width = packed ? ceil_div(spec_.max_query_len, 8) : spec_.max_query_len;
    if (rows.shape[0] > 0 && rows.shape[1] < width) {
      check_.fail(shape_of("tree_mask", rows) + "; its width must be at least " +
                  std::to_string(width) +
                  " for max_query_len=" + std::to_string(spec_.max_query_len));
    }
    problem_.masks.tree = {{data, packed}, mask_stride(rows, 0)};
    problem_.features |= kTreeMask;
  }

  void add_item_mask(const ItemMask& mask) {
    const TensorView& positions = mask.item_positions;
    ItemMaskTensors& items = problem_.masks.items;
    items.prefix_lens = array<int>("item_mask.prefix_lens", mask.prefix_lens,
                                   {DType::kInt32, DType::kUInt32}, {{"requests"}});
    items.positions = array<u8>("item_mask.item_positions", positions,
                                {DType::kInt32, DType::kUInt16}, {{"requests"}, {"width"}});
    cover("item_mask.prefix_lens", mask.prefix_lens, mask.prefix_lens.shape[0]);
    cover("item_mask.item_positions", positions, positions.shape[0]);
    items.row_stride = mask_stride(positions, 0);
    items.width = positions.shape[1];
    items.narrow_positions = positions.dtype == DType::kUInt16;
    problem_.features |= kItemMask;
  }

  void add_block_mask(const BlockMask& mask) {
    const TensorView& blocks = mask.blocks;
    const u8* data = array<u8>("block_mask.blocks", blocks, {DType::kBool},
                               {{"requests or 1"}, {"query blocks"}, {"key blocks"}});
    check_.range("block_mask.block_queries", mask.block_queries, 1, kMaxKvLen);
    check_.range("block_mask.block_keys", mask.block_keys, 1, kMaxKvLen);
    if (blocks.shape[0] != 1) cover("block_mask.blocks", blocks, blocks.shape[0]);
    // No request has more blocks than this, so any further ones are never read.
    const auto count = [&](int axis) {
      return static_cast<int>(std::min<std::int64_t>(blocks.shape[axis], kMaxKvLen));
    };
    problem_.masks.blocks = {.blocks = data,
                             .request_stride = mask_stride(blocks, 0),
                             .row_stride = mask_stride(blocks, 1),
                             .query_blocks = count(1),
                             .key_blocks = count(2),
                             .block_queries = Divisor::of(mask.block_queries),
                             .block_keys = Divisor::of(mask.block_keys)};
    problem_.features |= kBlockMask;
  }

 private:
  [[nodiscard]] Axis tokens() const { return {"tokens", problem_.query_tokens}; }

  /// The data of a tensor whose last axis has stride 1.
  template <class T>
  [[nodiscard]] const T* array(const char* name, const TensorView& tensor,
                               std::initializer_list<DType> dtypes,
                               std::initializer_list<Axis> axes) const {
    check_.tensor(name, tensor, spec_.device, dtypes, axes);
    check_.rows(name, tensor, dtype_bytes(tensor.dtype));
    return static_cast<const T*>(tensor.data);
  }

  /// Null if the tensor is not given.
  const int* request_ints(const char* name, const TensorView& tensor) {
    if (!tensor.given()) return nullptr;
    const int* data = array<int>(name, tensor, {DType::kInt32}, {{"requests"}});
    cover(name, tensor, tensor.shape[0]);
    return data;
  }

  /// Notes that a tensor has data for this many requests.
  void cover(const char* name, const TensorView& tensor, std::int64_t covered) {
    if (covered < requests_) {
      check_.fail(shape_of(name, tensor) + "; it must cover the batch's " +
                  std::to_string(requests_) + (requests_ == 1 ? " request" : " requests"));
    }
    problem_.covered_requests =
        static_cast<int>(std::min<std::int64_t>(problem_.covered_requests, covered));
  }

  const Checker& check_;
  const AttentionSpec& spec_;
  int requests_;
  Problem& problem_;
};

void check_custom_length(const Checker& check, const CustomMask& mask, int query_len, int kv_len) {
  const char* name = "custom_mask.data";
  const TensorView& data = mask.data;
  if (data.rank == 2) {
    check.shape(name, data, {{"tokens", query_len}, {"kv_tokens", kv_len}});
    return;
  }
  const bool packed = data.dtype == DType::kUInt8;
  const i64 entries = i64{query_len} * kv_len;
  const i64 needed = packed ? ceil_div<i64>(entries, 8) : entries;
  const bool may_be_longer = mask.indptr.given();
  if (may_be_longer ? data.shape[0] >= needed : data.shape[0] == needed) return;
  check.fail(shape_of(name, data) + "; for " + std::to_string(query_len) + " queries and " +
             std::to_string(kv_len) + " keys it must have " + (may_be_longer ? "at least " : "") +
             std::to_string(needed) + (packed ? " bytes" : " entries"));
}

void check_block_count(const Checker& check, const BlockMask& mask, int query_len, int kv_len) {
  const auto rows = ceil_div<i64>(query_len, mask.block_queries);
  const auto columns = ceil_div<i64>(kv_len, mask.block_keys);
  if (mask.blocks.shape[1] >= rows && mask.blocks.shape[2] >= columns) return;
  check.fail(shape_of("block_mask.blocks", mask.blocks) + "; for " + std::to_string(query_len) +
             " queries and " + std::to_string(kv_len) + " keys it must be at least [1, " +
             std::to_string(rows) + ", " + std::to_string(columns) + "]");
}

}  // namespace

void add_masks_and_positions(const Checker& check, const AttentionSpec& spec,
                             const AttentionOptions& options, int requests, Problem& problem) {
  problem.covered_requests = kMaxRequests;
  RequestOptions request_options(check, spec, requests, problem);
  request_options.add_positions(options.positions);
  if (options.custom_mask) request_options.add_custom_mask(*options.custom_mask);
  if (options.tree_mask.given()) request_options.add_tree_mask(options.tree_mask);
  if (options.item_mask) request_options.add_item_mask(*options.item_mask);
  if (options.block_mask) request_options.add_block_mask(*options.block_mask);
}

void check_mask_lengths(const Checker& check, const AttentionOptions& options, int query_len,
                        int kv_len) {
  if (options.custom_mask) check_custom_length(check, *options.custom_mask, query_len, kv_len);
  if (options.block_mask) check_block_count(check, *options.block_mask, query_len, kv_len);
}

}  // namespace pagewarp::attn

#include "indexer/checks.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <variant>

#include "core/element.h"
#include "indexer/check_cache.h"

namespace pagewarp::indexer {
namespace {

static_assert(kBadPageId == kStatusBadPageId && kBadKvLength == kStatusBadKvLength);

constexpr int kMaxShares = 1 << 16;

template <class T>
PerHead<T> per_head(const TensorView& tensor) {
  return {static_cast<const T*>(tensor.data), tensor.strides[0], tensor.strides[1]};
}

const char* format_name(bool fp4) { return fp4 ? "MXFP4" : "FP8"; }

Logits check_queries(const Checker& check, const IndexerQueries& queries) {
  const TensorView& q = queries.q;
  check.shape("q", q, {{"rows"}, {"heads"}, {"width"}});
  check.dtype("q", q, {DType::kFloat8E4M3, DType::kUInt8});
  const bool fp4 = q.dtype == DType::kUInt8;
  check.shape("q", q, {{"rows"}, {"heads"}, {"width", data_bytes(fp4)}});
  if (q.shape[1] != 32 && q.shape[1] != 64) {
    check.fail("q has shape " + shape_string(q) + "; it must have 32 or 64 heads");
  }
  check.range("the row count of q", q.shape[0], 0, kMaxRows);
  check.rows("q", q, 16);

  const auto check_per_head = [&](const char* name, const TensorView& tensor, DType dtype) {
    check.tensor(name, tensor, q.device, dtype, {{"rows", q.shape[0]}, {"heads", q.shape[1]}});
    check.elements(name, tensor);
  };
  check_per_head("weights", queries.weights, DType::kFloat32);
  if (fp4) {
    check_per_head("q_scales", queries.scales, DType::kInt32);
  } else if (queries.scales.given()) {
    check.fail("q_scales is given, and q is FP8; fold its scales into weights");
  }
  Problem problem{};
  problem.rows.count = static_cast<int>(q.shape[0]);
  problem.q = per_head<u8>(q);
  problem.q_scales = per_head<u32>(queries.scales);
  problem.weights = per_head<float>(queries.weights);
  return {q.device,
          {.fp4 = fp4, .ragged = false, .heads = static_cast<int>(q.shape[1]), .narrow = false},
          problem};
}

/// Lengths of one axis are taken to be for one row each.
Rows check_lengths(const Checker& check, const TensorView& lengths, Device device) {
  const bool per_row = lengths.rank == 2;
  if (per_row) {
    check.tensor("lengths", lengths, device, DType::kInt32, {{"requests"}, {"tokens"}});
    check.range("the token count of lengths", lengths.shape[1], 1, kMaxTokens);
  } else {
    check.tensor("lengths", lengths, device, DType::kInt32, {{"requests"}});
  }
  check.range("the request count of lengths", lengths.shape[0], 0, kMaxRows);
  check.elements("lengths", lengths);
  const int groups = static_cast<int>(lengths.shape[0]);
  const int tokens = per_row ? static_cast<int>(lengths.shape[1]) : 1;
  return {.starts = nullptr,
          .ends = static_cast<const int*>(lengths.data),
          .start_stride = 0,
          .group_stride = lengths.strides[0],
          .token_stride = per_row ? lengths.strides[1] : 0,
          .count = groups * tokens,
          .groups = groups,
          .tokens = tokens,
          .staggered = !per_row,
          .key_limit = kMaxKeys};
}

Rows check_request_rows(const Checker& check, const TensorView& lengths, Device device, int count) {
  Rows rows = check_lengths(check, lengths, device);
  if (rows.staggered && rows.groups > 0) {
    rows.tokens = std::clamp(count / rows.groups, 1, kMaxTokens);
    rows.count = rows.groups * rows.tokens;
  }
  if (rows.count != count) {
    check.fail("q has " + std::to_string(count) + " rows, and lengths has shape " +
               shape_string(lengths) + "; q must have " +
               (rows.staggered ? "the same 1 to 8 rows for each request" : "one for each length"));
  }
  return rows;
}

/// Returns the number of shares.
int check_boundaries(const Checker& check, const TensorView& schedule, Device device) {
  check.tensor("schedule", schedule, device, DType::kInt32, {{"rows"}, {"columns", 2}});
  check.range("the row count of schedule", schedule.shape[0], 2, kMaxShares + 1);
  check.contiguous("schedule", schedule);
  return static_cast<int>(schedule.shape[0] - 1);
}

void check_keys(const Checker& check, const PagedIndexerKeys& keys, Logits& logits) {
  Problem& problem = logits.problem;
  const Cache cache = check_cache(check, keys.cache, logits.device, keys.interleaved_scales);
  if (cache.fp4 != logits.form.fp4) {
    check.fail("cache has shape " + shape_string(keys.cache) + ", and q is " +
               format_name(logits.form.fp4) + "; its width must then be " +
               std::to_string(data_bytes(logits.form.fp4) + kScaleBytes) + " bytes");
  }
  problem.rows = check_request_rows(check, keys.lengths, logits.device, problem.rows.count);
  check.tensor("pages", keys.pages, logits.device, DType::kInt32,
               {{"requests", problem.rows.groups}, {"pages"}});
  check.elements("pages", keys.pages);
  const std::int64_t pages =
      std::min<std::int64_t>(keys.pages.shape[1], kMaxKeys >> cache.page_shift);
  problem.rows.key_limit = static_cast<int>(pages << cache.page_shift);
  problem.paged = {cache, static_cast<const int*>(keys.pages.data), keys.pages.strides[0],
                   keys.pages.strides[1]};
  if (keys.schedule.given()) {
    problem.shares = check_boundaries(check, keys.schedule, logits.device);
    problem.schedule = static_cast<const Boundary*>(keys.schedule.data);
  }
}

void check_keys(const Checker& check, const RaggedIndexerKeys& keys, Logits& logits) {
  const bool fp4 = logits.form.fp4;
  const int count = logits.problem.rows.count;
  check.tensor("k", keys.k, logits.device, fp4 ? DType::kUInt8 : DType::kFloat8E4M3,
               {{"keys"}, {"width", data_bytes(fp4)}});
  check.range("the key count of k", keys.k.shape[0], 0, kMaxKeys);
  check.rows("k", keys.k, 16);
  check.tensor("k_scales", keys.scales, logits.device, fp4 ? DType::kInt32 : DType::kFloat32,
               {{"keys", keys.k.shape[0]}});
  check.contiguous("k_scales", keys.scales);
  check.tensor("starts", keys.starts, logits.device, DType::kInt32, {{"rows", count}});
  check.elements("starts", keys.starts);
  check.tensor("ends", keys.ends, logits.device, DType::kInt32, {{"rows", count}});
  check.elements("ends", keys.ends);
  logits.form.ragged = true;
  logits.problem.ragged = {static_cast<const u8*>(keys.k.data), keys.k.strides[0],
                           static_cast<const u32*>(keys.scales.data)};
  logits.problem.rows = {.starts = static_cast<const int*>(keys.starts.data),
                         .ends = static_cast<const int*>(keys.ends.data),
                         .start_stride = keys.starts.strides[0],
                         .group_stride = keys.ends.strides[0] * kRaggedTokens,
                         .token_stride = keys.ends.strides[0],
                         .count = count,
                         .groups = ceil_div(count, kRaggedTokens),
                         .tokens = kRaggedTokens,
                         .staggered = false,
                         .key_limit = static_cast<int>(keys.k.shape[0])};
}

}  // namespace

Logits check_inputs(const Checker& check, const IndexerQueries& queries, const IndexerKeys& keys) {
  Logits logits = check_queries(check, queries);
  std::visit([&](const auto& given) { check_keys(check, given, logits); }, keys);
  return logits;
}

void check_output(const Checker& check, const IndexerLogits& out, Logits& logits) {
  Problem& problem = logits.problem;
  const TensorView& tensor = out.logits;
  check.tensor("out", tensor, logits.device, {DType::kFloat32, DType::kFloat16, DType::kBFloat16},
               {{"rows", problem.rows.count}, {"columns"}});
  check.range("the column count of out", tensor.shape[1], 0, kMaxKeys);
  check.rows("out", tensor, dtype_bytes(tensor.dtype));
  check.distinct_elements("out", tensor);
  problem.logits = static_cast<u8*>(tensor.data);
  problem.logits_stride = tensor.strides[0] * dtype_bytes(tensor.dtype);
  logits.form.narrow = tensor.dtype != DType::kFloat32;
  problem.logits_type = element_of(tensor.dtype);
  problem.columns = static_cast<int>(tensor.shape[1]);
  problem.rows.key_limit = std::min(problem.rows.key_limit, problem.columns);
  problem.fill = out.fill;
  problem.status = check.status(out.status, logits.device);
}

void check_apart(const Checker& check, std::initializer_list<NamedTensor> outputs,
                 const IndexerQueries& queries, const IndexerKeys& keys) {
  check.apart(outputs,
              {{"q", queries.q}, {"q_scales", queries.scales}, {"weights", queries.weights}});
  if (const auto* paged = std::get_if<PagedIndexerKeys>(&keys)) {
    check.apart(outputs, {{"cache", paged->cache},
                          {"pages", paged->pages},
                          {"lengths", paged->lengths},
                          {"schedule", paged->schedule}});
  } else {
    const auto& [k, scales, starts, ends] = std::get<RaggedIndexerKeys>(keys);
    check.apart(outputs, {{"k", k}, {"k_scales", scales}, {"starts", starts}, {"ends", ends}});
  }
}

ScheduleProblem check_schedule(const Checker& check, const TensorView& lengths,
                               const TensorView& schedule) {
  const Rows rows = check_lengths(check, lengths, lengths.device);
  check.range("the request count of lengths", rows.groups, 0, kMaxScheduledRequests);
  const int shares = check_boundaries(check, schedule, lengths.device);
  check.apart("schedule", schedule, "lengths", lengths);
  return {rows, static_cast<Boundary*>(schedule.data), shares};
}

}  // namespace pagewarp::indexer

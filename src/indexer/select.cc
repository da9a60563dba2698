// The workspace holds the logits of as many rows as fit, and then those rows' notes.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "indexer/checks.h"
#include "indexer/run.h"
#include "pagewarp/indexer.h"
#include "pagewarp/top_k.h"
#include "trace/record_deepseek.h"

namespace pagewarp {
namespace indexer {
namespace {

constexpr std::size_t kMostPreferredBytes = std::size_t{256} << 20;

/// A multiple of 128, so that a warp's logits fill one cache line.
std::size_t logits_bytes(int columns) { return round_up(columns, kWarpKeys) * sizeof(float); }

std::size_t row_bytes(int columns) { return logits_bytes(columns) + (2 * sizeof(int)); }

WorkspaceSize workspace_size(int rows, int columns) {
  const std::size_t minimum = std::min(rows, kMaxTokens) * row_bytes(columns);
  return {minimum, std::max(minimum, std::min(rows * row_bytes(columns), kMostPreferredBytes))};
}

TensorView row_range(TensorView tensor, int first, int count) {
  if (!is_empty(tensor)) {
    tensor.data =
        static_cast<u8*>(tensor.data) + (first * tensor.strides[0] * dtype_bytes(tensor.dtype));
  }
  tensor.shape[0] = count;
  return tensor;
}

/// Only the `groups` groups from `first`.
Logits group_range(Logits logits, int first, int groups) {
  Problem& problem = logits.problem;
  Rows& rows = problem.rows;
  if (groups == rows.groups) return logits;
  const int first_row = first * rows.tokens;
  problem.schedule = nullptr;
  problem.q.data = problem.q.at(first_row, 0);
  problem.weights.data = problem.weights.at(first_row, 0);
  if (logits.form.fp4) problem.q_scales.data = problem.q_scales.at(first_row, 0);
  if (logits.form.ragged) {
    rows.starts += first_row * rows.start_stride;
  } else if (rows.key_limit > 0) {
    problem.paged.pages = problem.paged.page_of(first, 0);
  }
  rows.ends += first * rows.group_stride;
  rows.count = std::min(groups * rows.tokens, rows.count - first_row);
  rows.groups = groups;
  return logits;
}

void place_output(Problem& problem, void* workspace) {
  problem.columns = problem.rows.key_limit;
  problem.logits = static_cast<u8*>(workspace);
  problem.logits_stride = static_cast<i64>(logits_bytes(problem.columns));
  problem.logits_type = Element::kF32;
  int* notes =
      reinterpret_cast<int*>(problem.logits + (problem.rows.count * problem.logits_stride));
  problem.notes = {.origins = notes, .lengths = notes + problem.rows.count};
}

void select_range(const Logits& all, const IndexerKeys& keys, const IndexerSelection& out,
                  void* workspace, Span groups, Stream stream) {
  Logits logits = group_range(all, groups.begin, groups.end - groups.begin);
  Problem& problem = logits.problem;
  place_output(problem, workspace);
  run(logits, stream);

  const int count = problem.rows.count;
  const auto per_row = [&](const int* data) {
    return TensorView::contiguous(data, DType::kInt32, logits.device, {count});
  };
  TopKTensors picks;
  picks.scores = TensorView::contiguous(workspace, DType::kFloat32, logits.device,
                                        {count, round_up(problem.columns, kWarpKeys)});
  picks.lengths = per_row(problem.notes.lengths);
  picks.indices = row_range(out.slots, groups.begin * problem.rows.tokens, count);
  picks.status = out.status;
  if (const auto* paged = std::get_if<PagedIndexerKeys>(&keys)) {
    picks.table.pages = row_range(paged->pages, groups.begin, problem.rows.groups);
    picks.table.page_size = problem.paged.cache.page_size();
    picks.table.rows = per_row(problem.notes.origins);
  } else {
    picks.starts = picks.offsets = per_row(problem.notes.origins);
  }
  top_k(picks, out.ties, stream);
}

void check_selection(const Checker& check, const IndexerKeys& keys, const IndexerSelection& out,
                     Logits& logits) {
  Rows& rows = logits.problem.rows;
  check.tensor("out", out.slots, logits.device, DType::kInt32, {{"rows", rows.count}, {"k"}});
  check.rows("out", out.slots, sizeof(int));
  check.distinct_elements("out", out.slots);
  check.range("max_keys", out.max_keys, 0, kMaxKeys);
  if (const auto* paged = std::get_if<PagedIndexerKeys>(&keys)) {
    check.rows("pages", paged->pages, sizeof(int));
    if (out.max_keys > 0) rows.key_limit = std::min(rows.key_limit, out.max_keys);
  }
  logits.problem.status = check.status(out.status, logits.device);
}

}  // namespace
}  // namespace indexer

WorkspaceSize indexer_select_workspace_size(Device /*device*/, int rows, int max_keys) {
  const Checker check{"indexer_select_workspace_size"};
  check.range("rows", rows, 0, indexer::kMaxRows);
  check.range("max_keys", max_keys, 0, indexer::kMaxKeys);
  return indexer::workspace_size(rows, max_keys);
}

void indexer_select(const IndexerQueries& queries, const IndexerKeys& keys,
                    const IndexerSelection& out, const TensorView& workspace, Stream stream) {
  const Checker check{"indexer_select"};
  indexer::Logits logits = indexer::check_inputs(check, queries, keys);
  indexer::check_selection(check, keys, out, logits);
  const indexer::Rows& rows = logits.problem.rows;
  const std::size_t bytes = check.workspace(
      workspace, logits.device, indexer::workspace_size(rows.count, rows.key_limit).minimum);
  indexer::check_apart(check, {{"out", out.slots}, {"workspace", workspace}}, queries, keys);
  if (is_empty(out.slots)) return;
  if (trace::enabled()) trace::record_indexer_select(logits, out.slots);
  const trace::InnerRuns inner_runs;

  const auto room = static_cast<std::int64_t>(bytes / indexer::row_bytes(rows.key_limit));
  const int most = room >= rows.count ? rows.groups : static_cast<int>(room / rows.tokens);
  const int each = ceil_div(rows.groups, ceil_div(rows.groups, most));
  for (int first = 0; first < rows.groups; first += each) {
    const indexer::Span groups{first, std::min(first + each, rows.groups)};
    indexer::select_range(logits, keys, out, workspace.data, groups, stream);
  }
}

}  // namespace pagewarp

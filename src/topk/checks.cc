#include "topk/checks.h"

#include <cstdint>

namespace pagewarp::topk {
namespace {

Matrix matrix_of(const Checker& check, const char* name, const TensorView& tensor) {
  check.rows(name, tensor, dtype_bytes(tensor.dtype));
  return {static_cast<u8*>(tensor.data), stride_bytes(tensor, 0)};
}

Matrix check_scores(const Checker& check, const TensorView& scores) {
  check.shape("scores", scores, {{"rows"}, {"columns"}});
  check.dtype("scores", scores, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  check.range("the row count of scores", scores.shape[0], 0, kMaxInt);
  check.range("the column count of scores", scores.shape[1], 0, kMaxColumns);
  return matrix_of(check, "scores", scores);
}

Matrix check_output(const Checker& check, const char* name, const TensorView& output, DType dtype,
                    const TopKTensors& tensors) {
  if (!output.given()) return {};
  check.tensor(name, output, tensors.scores.device, dtype,
               {{"rows", tensors.scores.shape[0]}, {"k", tensors.indices.shape[1]}});
  const Matrix matrix = matrix_of(check, name, output);
  check.distinct_elements(name, output);
  return matrix;
}

const int* check_per_row(const Checker& check, const char* name, const TensorView& tensor,
                         const TensorView& scores) {
  if (!tensor.given()) return nullptr;
  check.tensor(name, tensor, scores.device, DType::kInt32, {{"rows", scores.shape[0]}});
  check.contiguous(name, tensor);
  return static_cast<const int*>(tensor.data);
}

void check_transform(const Checker& check, const TopKTensors& tensors, Problem& problem) {
  const SlotTable& table = tensors.table;
  if (!table.pages.given()) {
    if (table.rows.given() || table.starts.given() || table.page_size != 1) {
      check.fail("page_size, table_rows or table_starts is set; they need a page_table");
    }
    problem.shifts = check_per_row(check, "offsets", tensors.offsets, tensors.scores);
    return;
  }
  if (tensors.offsets.given()) check.fail("page_table and offsets are both given; pass only one");
  check.tensor("page_table", table.pages, tensors.scores.device, DType::kInt32,
               {{"requests"}, {"pages"}});
  check.range("the row count of page_table", table.pages.shape[0],
              table.rows.given() ? 0 : tensors.scores.shape[0], kMaxInt);
  check.range("the column count of page_table", table.pages.shape[1], 0, kMaxInt);
  check.range("page_size", table.page_size, 1, kMaxInt);
  problem.has_table = true;
  problem.pages = matrix_of(check, "page_table", table.pages);
  problem.page_rows = static_cast<int>(table.pages.shape[0]);
  problem.page_columns = static_cast<int>(table.pages.shape[1]);
  problem.page_size = Divisor::of(table.page_size);
  problem.table_rows = check_per_row(check, "table_rows", table.rows, tensors.scores);
  problem.shifts = check_per_row(check, "table_starts", table.starts, tensors.scores);
}

void check_outputs_apart(const Checker& check, const TopKTensors& tensors) {
  check.apart({{"out", tensors.indices},
               {"values", tensors.values},
               {"raw_indices", tensors.raw_indices},
               {"status", tensors.status}},
              {{"scores", tensors.scores},
               {"lengths", tensors.lengths},
               {"starts", tensors.starts},
               {"offsets", tensors.offsets},
               {"page_table", tensors.table.pages},
               {"table_rows", tensors.table.rows},
               {"table_starts", tensors.table.starts}});
}

}  // namespace

Problem check_top_k(const Checker& check, const TopKTensors& tensors, TieBreak ties) {
  const TensorView& scores = tensors.scores;
  const TensorView& indices = tensors.indices;
  Problem problem{};
  problem.scores = check_scores(check, scores);
  check.shape("out", indices, {{"rows", scores.shape[0]}, {"k"}});
  check.dtype("out", indices, {DType::kInt32, DType::kInt64});
  check.range("k", indices.shape[1], 1, kMaxK);
  check.range("ties", static_cast<std::int64_t>(ties), 0, 1);
  problem.indices = check_output(check, "out", indices, indices.dtype, tensors);
  problem.values = check_output(check, "values", tensors.values, scores.dtype, tensors);
  problem.raw_indices =
      check_output(check, "raw_indices", tensors.raw_indices, DType::kInt32, tensors);
  problem.lengths = check_per_row(check, "lengths", tensors.lengths, scores);
  problem.starts = check_per_row(check, "starts", tensors.starts, scores);
  check_transform(check, tensors, problem);
  problem.status = check.status(tensors.status, scores.device);
  check_outputs_apart(check, tensors);
  problem.rows = static_cast<int>(scores.shape[0]);
  problem.columns = static_cast<int>(scores.shape[1]);
  problem.k = static_cast<int>(indices.shape[1]);
  problem.wide_indices = indices.dtype == DType::kInt64;
  problem.higher_ties = ties == TieBreak::kHigherIndex;
  return problem;
}

}  // namespace pagewarp::topk

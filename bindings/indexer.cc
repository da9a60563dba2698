// pagewarp/indexer.h through the FFI. python/pagewarp/_indexer.py passes the same arguments.
#include "pagewarp/indexer.h"

#include <cstdint>
#include <vector>

#include "choice.h"
#include "export.h"
#include "indexer/checks.h"
#include "indexer/choose.h"
#include "indexer/cuda.h"
#include "kernels.h"

namespace pagewarp::bindings {
namespace {

IndexerQueries read_queries(Arguments& in) {
  return {.q = in.tensor("q"),
          .scales = in.optional_tensor("q_scales"),
          .weights = in.tensor("weights")};
}

IndexerKeys read_keys(Arguments& in) {
  if (in.flag("ragged")) {
    return RaggedIndexerKeys{.k = in.tensor("k"),
                             .scales = in.tensor("k_scales"),
                             .starts = in.tensor("starts"),
                             .ends = in.tensor("ends")};
  }
  return PagedIndexerKeys{.cache = in.tensor("cache"),
                          .pages = in.tensor("pages"),
                          .lengths = in.tensor("lengths"),
                          .schedule = in.optional_tensor("schedule"),
                          .interleaved_scales = in.flag("interleaved_scales")};
}

void logits(Arguments& in) {
  const IndexerQueries queries = read_queries(in);
  const IndexerKeys keys = read_keys(in);
  const IndexerLogits out{
      .logits = in.tensor("out"), .fill = in.flag("fill"), .status = in.optional_tensor("status")};
  indexer_logits(queries, keys, out, current_stream(queries.q.device));
}

/// The rows of `q`, and the most keys that one of them can have.
ffi::Array<std::int64_t> extent(Arguments& in) {
  const ffi::String operation = in.text("operation");
  const IndexerQueries queries = read_queries(in);
  const indexer::Rows rows =
      indexer::check_inputs(Checker{operation.c_str()}, queries, read_keys(in)).problem.rows;
  return {rows.count, rows.key_limit};
}

int schedule_rows(Arguments& in) { return indexer_schedule_rows(in.device("device")); }

void schedule(Arguments& in) {
  const TensorView lengths = in.tensor("lengths");
  indexer_schedule(lengths, in.tensor("out"), current_stream(lengths.device));
}

ffi::Array<std::int64_t> workspace_size(Arguments& in) {
  const Device device = in.device("device");
  const int rows = in.integer("rows");
  const WorkspaceSize size = indexer_select_workspace_size(device, rows, in.integer("max_keys"));
  return {static_cast<std::int64_t>(size.minimum), static_cast<std::int64_t>(size.preferred)};
}

void select(Arguments& in) {
  const IndexerQueries queries = read_queries(in);
  const IndexerKeys keys = read_keys(in);
  const int k = in.integer("k");
  const IndexerSelection out{.slots = in.tensor("out"),
                             .max_keys = in.optional_count("max_keys"),
                             .ties = read_ties(in),
                             .status = in.optional_tensor("status")};
  in.check().range("k", k, 1, indexer::kMaxKeys);
  in.check().shape("out", out.slots, {{"rows"}, {"k", k}});
  indexer_select(queries, keys, out, in.tensor("workspace"), current_stream(queries.q.device));
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  indexer::Form form{.fp4 = in.flag("fp4"),
                     .ragged = in.flag("ragged"),
                     .heads = in.integer("heads"),
                     .narrow = false};
  const int tokens = in.integer("tokens");
  if (form.heads != 32 && form.heads != 64) in.check().fail("heads must be 32 or 64");
  in.check().range("tokens", tokens, 1, indexer::kMaxTokens);
  std::vector<KernelSource> sources;
  for (const bool narrow : {false, true}) {
    form.narrow = narrow;
    const int group = form.ragged ? indexer::kRaggedTokens : tokens;
    sources.push_back(kernel_source(indexer::choose_config(form, group, limits), limits));
  }
  if (!form.ragged) sources.push_back(kernel_source(indexer::ScheduleConfig{}, limits));
  return describe_kernels(sources);
}

}  // namespace

PW_EXPORT(indexer_logits, "indexer_logits", logits)
PW_EXPORT(indexer_extent, "indexer", extent)
PW_EXPORT(indexer_schedule_rows, "indexer_schedule_rows", schedule_rows)
PW_EXPORT(indexer_schedule, "indexer_schedule", schedule)
PW_EXPORT(indexer_select_workspace_size, "indexer_select_workspace_size", workspace_size)
PW_EXPORT(indexer_select, "indexer_select", select)
PW_EXPORT(indexer_kernels, "indexer.kernels", kernels)

}  // namespace pagewarp::bindings

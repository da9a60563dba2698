// pagewarp/top_k.h through the FFI. python/pagewarp/_top_k.py passes the same arguments.
#include "pagewarp/top_k.h"

#include <vector>

#include "choice.h"
#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "topk/cuda.h"

namespace pagewarp::bindings {
namespace {

void select(Arguments& in) {
  const int k = in.integer("k");
  const TopKTensors tensors{.scores = in.tensor("scores"),
                            .lengths = in.optional_tensor("lengths"),
                            .starts = in.optional_tensor("starts"),
                            .indices = in.tensor("out"),
                            .values = in.optional_tensor("values"),
                            .raw_indices = in.optional_tensor("raw_indices"),
                            .table = {.pages = in.optional_tensor("page_table"),
                                      .page_size = in.integer("page_size"),
                                      .rows = in.optional_tensor("table_rows"),
                                      .starts = in.optional_tensor("table_starts")},
                            .offsets = in.optional_tensor("offsets"),
                            .status = in.optional_tensor("status")};
  const TieBreak ties = read_ties(in);
  in.check().range("k", k, 1, topk::kMaxK);
  in.check().shape("scores", tensors.scores, {{"rows"}, {"columns"}});
  in.check().shape("out", tensors.indices, {{"rows", tensors.scores.shape[0]}, {"k", k}});
  top_k(tensors, ties, current_stream(tensors.scores.device));
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const Element type = element_of(in.dtype("dtype"));
  std::vector<KernelSource> sources;
  for (const topk::KernelChoice choice : topk::kernel_choices(type, limits)) {
    sources.push_back(topk::kernel_source(choice, limits));
  }
  return describe_kernels(sources);
}

}  // namespace

PW_EXPORT(top_k, "top_k", select)
PW_EXPORT(top_k_kernels, "top_k.kernels", kernels)

}  // namespace pagewarp::bindings

// `append_indexer` through the FFI. python/pagewarp/_append_indexer.py passes the same arguments.
#include <array>

#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "kv_cache/cuda.h"
#include "pagewarp/indexer.h"

namespace pagewarp::bindings {
namespace {

void append(Arguments& in) {
  const AppendIndexerTensors tensors{.k = in.tensor("k"),
                                     .cache = in.tensor("cache"),
                                     .slots = in.tensor("slots"),
                                     .status = in.optional_tensor("status")};
  const AppendIndexerOptions options{.power_of_two_scales = in.flag("power_of_two_scales"),
                                     .interleaved_scales = in.flag("interleaved_scales")};
  append_indexer(tensors, options, current_stream(tensors.k.device));
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const kv_cache::IndexerConfig config{.type = element_of(in.dtype("dtype")),
                                       .fp4 = in.flag("fp4")};
  return describe_kernels(std::array{kv_cache::kernel_source(config, limits)});
}

}  // namespace

PW_EXPORT(append_indexer, "append_indexer", append)
PW_EXPORT(append_indexer_kernels, "append_indexer.kernels", kernels)

}  // namespace pagewarp::bindings

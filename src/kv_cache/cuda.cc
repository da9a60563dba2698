#include "kv_cache/cuda.h"

#include <string>

#include "runtime/config_text.h"
#include "runtime/kernel_for.h"

namespace pagewarp::kv_cache {
namespace {

/// For a kernel whose config is in the header of its own name.
KernelSource source_of(const std::string& entry, const std::string& config_type,
                       const std::string& fields, const DeviceLimits& limits) {
  const std::string include = "#include \"kv_cache/kernels/" + entry;
  return {.entry = entry,
          .text = include + ".h\"\nnamespace pagewarp::kv_cache {\nconstexpr " + config_type +
                  " kConfig{" + fields + "};\n}\n" + include + ".cuh\"\n",
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = RowLanes::kThreads};
}

}  // namespace

KernelSource kernel_source(const Config& config, const DeviceLimits& limits) {
  const std::string fields = field("type", config.type) + field("cache_type", config.cache_type) +
                             field("head_dim", config.head_dim) +
                             field("value_dim", config.value_dim) +
                             field("compute_scales", config.compute_scales);
  return {.entry = "append_kv",
          .text = configured_text("kv_cache", fields, "append_kv.cuh"),
          .arch = limits.arch,
          .feature_arch = limits.feature_arch,
          .threads = RowLanes::kThreads};
}

KernelSource kernel_source(const MlaConfig& config, const DeviceLimits& limits) {
  const std::string fields = field("type", config.type) + field("latent_type", config.latent_type) +
                             field("rope_type", config.rope_type) +
                             field("group_scales", config.group_scales);
  return source_of("append_mla", "MlaConfig", fields, limits);
}

KernelSource kernel_source(const IndexerConfig& config, const DeviceLimits& limits) {
  const std::string fields = field("type", config.type) + field("fp4", config.fp4);
  return source_of("append_indexer", "IndexerConfig", fields, limits);
}

void run_on_cuda(int device_index, const Config& config, const Problem& problem, Stream stream) {
  launch_kernel(device_index, config, config.row_lanes().blocks_for(problem.rows), problem, stream);
}

void run_on_cuda(int device_index, const MlaConfig& config, const MlaProblem& problem,
                 Stream stream) {
  launch_kernel(device_index, config, MlaConfig::kRow.blocks_for(problem.tokens), problem, stream);
}

void run_on_cuda(int device_index, const IndexerConfig& config, const IndexerProblem& problem,
                 Stream stream) {
  launch_kernel(device_index, config, IndexerConfig::kRow.blocks_for(problem.tokens), problem,
                stream);
}

}  // namespace pagewarp::kv_cache

// Appending to a cache on the CPU.
#pragma once

#include "kv_cache/kernels/append_indexer.h"
#include "kv_cache/kernels/append_mla.h"
#include "kv_cache/kernels/problem.h"

namespace pagewarp::kv_cache {

void run_on_cpu(const Config& config, const Problem& problem);
void run_on_cpu(const MlaConfig& config, const MlaProblem& problem);
void run_on_cpu(const IndexerConfig& config, const IndexerProblem& problem);

}  // namespace pagewarp::kv_cache

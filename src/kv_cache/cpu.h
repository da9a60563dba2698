// Appending to a cache on the CPU.
#pragma once

#include "kv_cache/kernels/append_indexer.h"
#include "kv_cache/kernels/append_mla.h"
#include "kv_cache/kernels/problem.h"

namespace pagewarp::kv_cache {

/// One key or value of `dim` columns, with its scale if that is computed.
void write_row(const Config& config, const Side& side, int dim, const u8* source, Place place);

void run_on_cpu(const Config& config, const Problem& problem);
void run_on_cpu(const MlaConfig& config, const MlaProblem& problem);
void run_on_cpu(const IndexerConfig& config, const IndexerProblem& problem);

}  // namespace pagewarp::kv_cache

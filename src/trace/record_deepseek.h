// What a trace says about the calls of MLA, the indexer and top-k. The rules are those of record.h.
#pragma once

#include "attention/kernels/batch.h"
#include "indexer/checks.h"
#include "mla/check_cache.h"
#include "mla/checks.h"
#include "pagewarp/indexer.h"
#include "pagewarp/mla.h"
#include "pagewarp/top_k.h"
#include "trace/record.h"

namespace pagewarp::trace {

void record_mla(const MlaSpec& spec, const attn::BatchIndex& batch, const MlaTensors& tensors,
                const mla::Run& run);

void record_sparse_mla(const MlaTensors& tensors, const mla::Run& run);

void record_append_mla(const TensorView& rows, const mla::CheckedCache& cache);

void record_append_indexer(const TensorView& k, const indexer::Cache& cache);

void record_indexer_logits(const indexer::Logits& logits, const TensorView& out);

void record_indexer_select(const indexer::Logits& logits, const TensorView& slots);

void record_indexer_schedule(const TensorView& lengths);

void record_top_k(const TopKTensors& tensors);

}  // namespace pagewarp::trace

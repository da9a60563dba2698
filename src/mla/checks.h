// Turns the caller's arguments into what the back ends take, or refuses them.
#pragma once

#include "attention/kernels/batch.h"
#include "core/checks.h"
#include "mla/check_cache.h"
#include "mla/kernels/problem.h"
#include "pagewarp/mla.h"

namespace pagewarp::mla {

struct Run {
  Problem problem;
  Element type;
  CacheFormat format;
};

struct SparseRun {
  Run run;
  u32* status;  ///< May be null.
};

void check_device_and_heads(const Checker& check, Device device, int heads);

/// Returns the spec with its defaults filled in, as the next two take it.
MlaSpec check_spec(const Checker& check, MlaSpec spec);

attn::BatchIndex check_batch(const Checker& check, const MlaSpec& spec,
                             const TensorView& query_indptr, const KvIndex& kv);

Run check_run(const Checker& check, const MlaSpec& spec, const MlaTensors& tensors,
              const MlaOptions& options);

SparseRun check_sparse(const Checker& check, const MlaTensors& tensors, const ChosenSlots& chosen,
                       const MlaOptions& options);

}  // namespace pagewarp::mla

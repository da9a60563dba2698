// What a device must do to serve an MlaPlan. Every argument has been checked by now.
#pragma once

#include "attention/kernels/batch.h"
#include "mla/checks.h"
#include "pagewarp/error.h"

namespace pagewarp::mla {

class Backend {
 public:
  virtual ~Backend() = default;
  virtual void schedule(const attn::BatchIndex& batch, bool causal, Stream stream) = 0;
  virtual void run(const Run& run, Stream stream) = 0;
  virtual Status take_status(Stream stream) = 0;
};

}  // namespace pagewarp::mla

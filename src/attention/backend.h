// What a device must do to serve an AttentionPlan. Every argument has been checked by now.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/problem.h"
#include "pagewarp/attention.h"

namespace pagewarp::attn {

class Backend {
 public:
  virtual ~Backend() = default;
  virtual void schedule(const BatchIndex& batch, Visibility hint, Stream stream) = 0;
  /// `variant` is given if, and only if, the problem has the feature kVariant.
  virtual void run(const Problem& problem, const AttentionVariant* variant, Stream stream) = 0;

  /// A run without a variant in two parts, between which other plans may have theirs. `start`
  /// returns whether it has launched a kernel.
  virtual bool start(const Problem& /*problem*/, Stream /*stream*/) { return false; }
  virtual void finish(const Problem& problem, Stream stream) { run(problem, nullptr, stream); }

  virtual Status take_status(Stream stream) = 0;
};

}  // namespace pagewarp::attn

// Sampling on a CUDA device.
#pragma once

#include <cstdint>
#include <span>

#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"
#include "sampling/kernels/problem.h"

namespace pagewarp::sampling {

enum class Stage : std::uint8_t { kTestDrafts, kSurvey, kDraw, kSettleRows, kWriteRows };

struct KernelChoice {
  Config config;
  Stage stage;

  friend bool operator==(const KernelChoice&, const KernelChoice&) = default;
};

/// The kernels of `verify_drafts`, `sample` or `filter_scores`, in order.
std::span<const Stage> stages_of(Source source, bool writes_rows);

/// It needs no GPU.
KernelSource kernel_source(KernelChoice choice, const DeviceLimits& limits);

void run_on_cuda(int device_index, Config config, Problem problem, Stream stream);

}  // namespace pagewarp::sampling

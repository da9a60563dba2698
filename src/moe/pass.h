// One pass of a layer of experts over a run of tokens: scatter, product, gate, product, combine.
#pragma once

#include <vector>

#include "moe/checks.h"
#include "pagewarp/tensor.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::moe {

/// The workspace holds `Layout::of(layer.sizes, batch.tokens)`.
void run_pass(const Layer& layer, const Batch& batch, u8* workspace, Stream stream);

/// Every kernel that the layer can launch, for any number of tokens. It needs no GPU, and of the
/// products only their forms and the number of experts.
std::vector<KernelSource> kernel_sources(const Layer& layer, const DeviceLimits& limits);

}  // namespace pagewarp::moe

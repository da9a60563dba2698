// The programs that NVRTC compiles for attention.
#pragma once

#include "attention/kernels/config.h"
#include "pagewarp/attention_variant.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::attn {

KernelSource schedule_source(const DeviceLimits& limits);
/// `variant` is null unless the config has that feature.
KernelSource kernel_source(const KernelConfig& config, const AttentionVariant* variant,
                           const DeviceLimits& limits);

}  // namespace pagewarp::attn

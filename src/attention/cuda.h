// Attention on a CUDA device. Each `spec` has been checked, and its defaults filled in.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "attention/backend.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp::attn {

WorkspaceSize cuda_workspace_size(const AttentionSpec& spec);

/// `workspace` is aligned to 16 bytes and holds at least the minimum size.
std::unique_ptr<Backend> make_cuda_backend(const AttentionSpec& spec, void* workspace,
                                           std::size_t workspace_bytes);

/// Every kernel that a plan of this spec launches on such a device, for runs with these features
/// and this variant, which may be null. It needs no GPU.
std::vector<KernelSource> kernel_sources(const AttentionSpec& spec, const DeviceLimits& limits,
                                         u32 features = 0,
                                         const AttentionVariant* variant = nullptr);

}  // namespace pagewarp::attn

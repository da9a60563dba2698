// From a config to its loaded kernel, for operations that have no plan to keep it in.
#pragma once

#include <vector>

#include "core/environment.h"
#include "runtime/cuda_device.h"
#include "runtime/device_limits.h"
#include "runtime/kernel_source.h"

namespace pagewarp {

/// Loads `kernel_source(config, limits)`, a function in the namespace of `Config`, under
/// PAGEWARP_KERNELS as it is set now. A repeated call builds no source text and takes no lock.
template <class Config>
Kernel kernel_for(CudaDevice& device, const Config& config) {
  struct Entry {
    const CudaDevice* device;
    DeviceLimits limits;
    Config config;
    Kernel kernel;
  };
  thread_local std::vector<Entry> entries;

  const DeviceLimits limits = device.usable_limits();
  const auto load = [&] {
    const KernelSource source = kernel_source(config, limits);
    return device.load({&source, 1}).front();
  };
  if (!environment("PAGEWARP_KERNEL_DIR").empty()) return load();  // Its files may have changed.
  for (const Entry& entry : entries) {
    if (entry.config == config && entry.device == &device && entry.limits == limits) {
      return entry.kernel;
    }
  }
  entries.push_back({&device, limits, config, load()});
  return entries.back().kernel;
}

/// Launches that kernel, whose only parameter is `args`.
template <class Config, class Args>
void launch_kernel(int device_index, const Config& config, int blocks, const Args& args,
                   Stream stream) {
  CudaDevice& device = CudaDevice::get(device_index);
  device.launch(kernel_for(device, config), blocks, &args, stream);
}

}  // namespace pagewarp

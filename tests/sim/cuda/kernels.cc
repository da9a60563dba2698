// The driver's entry points for loading and launching kernels.
#include <dlfcn.h>

#include <cstring>
#include <span>

#include "build_config.h"
#include "cuda/cubin.h"
#include "cuda/export.h"
#include "cuda/files.h"
#include "cuda/state.h"
#include "machine/fault.h"
#include "machine/scheduler.h"

namespace pagewarp::sim {
namespace {

constexpr int kMaxArgsBytes = 4096;
constexpr unsigned kMaxBlocks = 0x7FFFFFFF;

void* open_cubin(const char* image, const Gpu& gpu) {
  CubinHeader header;
  std::memcpy(&header, image, sizeof(header));
  if (header.tag != CubinHeader::kTag || header.model_version != kModelVersion) {
    fail("the cubin was not made by this build of the simulator; set PAGEWARP_NVRTC_LIBRARY to it");
  }
  if (header.arch / 10 != gpu.arch / 10 || header.arch > gpu.arch) {
    fail("a cubin for sm_", header.arch, " does not run on sm_", gpu.arch);
  }
  const TemporaryFolder folder;
  folder.write("kernel.so", {image + sizeof(header), header.object_bytes});
  void* library = dlopen(folder.path("kernel.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail(dlerror());
  return library;
}

void check_launch(const cu::LaunchConfig& config, const Function& function) {
  const auto require = [&](bool holds, const auto&... rule) {
    if (!holds) fail("kernel ", function.name, ": ", rule...);
  };
  const KernelEntry& kernel = *function.kernel;
  const unsigned max_threads = lesser(kernel.max_threads, kMaxWarps * kLanes);
  require(function.device == current_device(), "it was loaded in the context of another device");
  require(
      config.grid[1] == 1 && config.grid[2] == 1 && config.block[1] == 1 && config.block[2] == 1,
      "only one-dimensional grids and blocks are modelled");
  require(config.grid[0] >= 1 && config.grid[0] <= kMaxBlocks, "the grid has ", config.grid[0],
          " blocks");
  require(config.block[0] >= 1 && config.block[0] <= max_threads, "the block has ", config.block[0],
          " threads; it may have 1 to ", max_threads);
  require(config.shared_bytes <= static_cast<unsigned>(function.max_shared_bytes), "it asks for ",
          config.shared_bytes, " bytes of shared memory and is allowed ",
          function.max_shared_bytes);
  require(kernel.args_bytes <= kMaxArgsBytes, "its arguments take more than ", kMaxArgsBytes,
          " bytes");
}

int cluster_size(const cu::LaunchAttribute& attribute, const Launch& launch) {
  const int size = attribute.value[0];
  if (launch.kernel->feature_arch < 90) fail("kernel ", launch.name, ": clusters need sm_90");
  if (size < 1 || size > kMaxClusterBlocks || attribute.value[1] != 1 || attribute.value[2] != 1 ||
      launch.blocks % size != 0) {
    fail("kernel ", launch.name, ": a cluster must be a row of 1 to ", kMaxClusterBlocks,
         " blocks that divides the grid's ", launch.blocks, ", and it has ", size);
  }
  return size;
}

void apply_attributes(const cu::LaunchConfig& config, Launch& launch) {
  for (const cu::LaunchAttribute& attribute :
       std::span(config.attributes, config.attribute_count)) {
    if (attribute.id == cu::kLaunchProgrammaticSerialization) {
      launch.dependent = attribute.value[0] != 0;
    } else if (attribute.id == cu::kLaunchClusterSize) {
      launch.cluster = cluster_size(attribute, launch);
    } else {
      fail("launch attribute ", attribute.id, " is not modelled");
    }
  }
}

/// Launches differ in their order of events, and a new seed starts the sequence again.
Random& seeded_random(DriverState& state) {
  const int seed = setting("PAGEWARP_SIM_SEED", 0, 0);
  if (std::exchange(state.seed, seed) != seed) state.random = Random(seed);
  return state.random;
}

}  // namespace

PAGEWARP_SIM_EXPORT cu::Result cuModuleLoadData(cu::Handle* module, const void* image) {
  return driver_call(kInvalidImage, [&](DriverState& state) {
    const int device = current_device();
    *module = &state.modules.emplace_back(
        Module{open_cubin(static_cast<const char*>(image), state.gpu), device});
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuModuleGetFunction(cu::Handle* function, cu::Handle module,
                                                   const char* name) {
  return driver_call(kNotFound, [&](DriverState& state) {
    const Module& loaded = *static_cast<const Module*>(module);
    const void* kernel = dlsym(loaded.library, text("pagewarp_kernel_", name).c_str());
    if (kernel == nullptr) fail("the module has no PW_KERNEL named ", name);
    *function = &state.functions.emplace_back(
        Function{name, static_cast<const KernelEntry*>(kernel), loaded.device});
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuFuncSetAttribute(cu::Handle function, int attribute, int value) {
  return driver_call(kInvalidValue, [&](DriverState& state) {
    if (attribute == cu::kFunctionSharedCarveOut) return;
    if (attribute != cu::kFunctionMaxDynamicSharedBytes)
      fail("function attribute ", attribute, " is not modelled");
    if (value < 0 || value > state.gpu.shared_bytes_per_block()) {
      fail("a block of sm_", state.gpu.arch, " has at most ", state.gpu.shared_bytes_per_block(),
           " bytes of shared memory");
    }
    static_cast<Function*>(function)->max_shared_bytes = value;
  });
}

PAGEWARP_SIM_EXPORT cu::Result cuLaunchKernelEx(const cu::LaunchConfig* config, cu::Handle handle,
                                                void** parameters, void** /*extra*/) {
  return driver_call(kLaunchFailed, [&](DriverState& state) {
    const Function& function = *static_cast<const Function*>(handle);
    check_launch(*config, function);
    Launch launch{.name = function.name,
                  .kernel = function.kernel,
                  .device = function.device,
                  .blocks = static_cast<int>(config->grid[0]),
                  .threads = static_cast<int>(config->block[0]),
                  .shared_bytes = static_cast<int>(config->shared_bytes),
                  .args = parameters[0],
                  .id = ++state.launches};
    apply_attributes(*config, launch);
    run(launch, state.memory, state.streams[{launch.device, config->stream}], seeded_random(state));
  });
}

}  // namespace pagewarp::sim

#include "runtime/diagnose.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <functional>
#include <system_error>

#include "pagewarp/runtime.h"
#include "runtime/cuda_device.h"
#include "runtime/driver.h"
#include "runtime/nvrtc_search.h"
#include "runtime/setup_error.h"

namespace pagewarp {
namespace {

constexpr int kProbeThreads = 32;

KernelSource probe_source(int arch) {
  return {.entry = "pagewarp_probe",
          .text = R"(#include "device/ptx/thread.cuh"
struct ProbeArgs { int* squares; };
PW_KERNEL(pagewarp_probe, 32, 1, ProbeArgs) {
  pagewarp::ptx::wait_for_previous_kernel();
  const int thread = pagewarp::ptx::thread_index();
  args.squares[thread] = thread * thread;
}
)",
          .arch = arch,
          .feature_arch = arch,
          .threads = kProbeThreads};
}

void run_probe(CudaDevice& device) {
  const KernelSource source = probe_source(device.limits().arch);
  const Kernel kernel = device.load({&source, 1}).front();
  std::array<int, kProbeThreads> squares{};
  const auto memory = device.allocate(sizeof(squares));
  void* const args = memory.get();
  device.zero(memory.get(), sizeof(squares), nullptr);
  device.launch(kernel, 1, static_cast<const void*>(&args), nullptr);
  device.read(squares.data(), memory.get(), sizeof(squares), nullptr);
  for (int thread = 0; thread < kProbeThreads; ++thread) {
    if (squares[thread] != thread * thread) throw Error("the test kernel gave a wrong result");
  }
}

std::string describe_gpu(int index, const CudaDevice& device) {
  const DeviceLimits limits = device.usable_limits();
  return "cuda:" + std::to_string(index) + " is " + device.name() + ", sm_" +
         std::to_string(limits.arch) + ", " + std::to_string(limits.sms) + " SMs; it uses the " +
         (limits.hopper_kernels ? "Hopper" : "portable") + " kernels";
}

std::string describe_nvrtc() {
  const Nvrtc& nvrtc = find_nvrtc();
  std::string detail = "NVRTC " + to_string(nvrtc.version()) + " at " + nvrtc.path();
  const auto driver = installed_driver_version();
  if (driver && !driver_runs(driver->major, nvrtc.version().major)) {
    throw SetupError(
        detail + " makes kernels that a CUDA " + to_string(*driver) + " driver cannot load",
        "Unset PAGEWARP_NVRTC_LIBRARY, or update the driver.");
  }
  return detail;
}

/// Whether files could be made in `folder`, once it and its missing parents had been made.
bool can_write_under(std::filesystem::path folder) {
  std::error_code error;
  folder = absolute(folder, error);
  while (!exists(folder, error) && folder.has_relative_path()) folder = folder.parent_path();
  return is_directory(folder, error) && access(folder.c_str(), W_OK | X_OK) == 0;
}

std::string describe_cache() {
  constexpr const char* kRemedy =
      "Set PAGEWARP_CACHE_DIR to a writable folder, or each process compiles what is missing anew.";
  const std::string folder = cache_directory();
  if (folder.empty()) throw SetupError("there is no cache folder, since HOME is not set", kRemedy);
  const CacheUsage usage = cache_usage();
  std::string detail = folder + " holds " + std::to_string(usage.entries) + " kernels in " +
                       std::to_string(usage.bytes) + " bytes";
  if (!can_write_under(folder)) throw SetupError(detail + ", and cannot be written", kRemedy);
  return detail;
}

class Examination {
 public:
  std::vector<Finding> run() {
    const std::vector<int> gpus = find_gpus();
    // Without a compiler, a GPU can still run what the cache holds.
    const bool needs_compiler = !gpus.empty() && cache_usage().entries == 0;
    const bool has_compiler =
        check("nvrtc", needs_compiler ? Severity::kError : Severity::kWarning, describe_nvrtc);
    check("cache", Severity::kWarning, describe_cache);
    if (!has_compiler) return findings_;

    const int arch = gpus.empty() ? kHopperArch : CudaDevice::get(gpus.front()).limits().arch;
    if (!check("compile", Severity::kError, [&] { return compile_probe(arch); })) return findings_;
    for (const int index : gpus) {
      check("run", Severity::kError, [&] {
        run_probe(CudaDevice::get(index));
        return "a test kernel ran correctly on cuda:" + std::to_string(index);
      });
    }
    return findings_;
  }

 private:
  /// Records what `step` returns, or else what it throws. Returns whether it passed.
  bool check(const char* topic, Severity if_failed, const std::function<std::string()>& step) {
    try {
      findings_.push_back({.topic = topic, .detail = step()});
      return true;
    } catch (const NoGpuError& error) {
      findings_.push_back({topic, error.problem(), error.remedy(), Severity::kWarning});
    } catch (const SetupError& error) {
      findings_.push_back({topic, error.problem(), error.remedy(), if_failed});
    } catch (const ValueError& error) {
      findings_.push_back({topic, error.what(), "Correct or unset that variable.", if_failed});
    } catch (const Error& error) {
      findings_.push_back(
          {topic, error.what(),
           "Check that nvidia-smi works and shows free memory, and reinstall NVRTC.", if_failed});
    }
    return false;
  }

  /// The indices of the GPUs that can be used.
  std::vector<int> find_gpus() {
    const bool has_driver = check("driver", Severity::kError, [] {
      return "CUDA " + to_string(Driver::get().version) + " driver at " + Driver::get().path;
    });
    std::vector<int> usable;
    for (int index = 0; has_driver && index < Driver::get().device_count; ++index) {
      const auto describe = [&] { return describe_gpu(index, CudaDevice::get(index)); };
      if (check("gpu", Severity::kError, describe)) usable.push_back(index);
    }
    return usable;
  }

  /// It goes past the cache, where an old entry would hide a broken compiler.
  static std::string compile_probe(int arch) {
    const Program program = make_program(probe_source(arch), current_kernel_files());
    const std::size_t bytes = find_nvrtc().compile(program).cubin.size();
    return "a test kernel compiled for sm_" + std::to_string(arch) + ", to " +
           std::to_string(bytes) + " bytes";
  }

  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> diagnose() { return Examination().run(); }

}  // namespace pagewarp

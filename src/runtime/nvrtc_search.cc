#include "runtime/nvrtc_search.h"

#include <algorithm>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "core/environment.h"
#include "runtime/compile.h"
#include "runtime/driver.h"
#include "runtime/setup_error.h"

namespace pagewarp {
namespace {

constexpr const char* kLibraryVariable = "PAGEWARP_NVRTC_LIBRARY";

struct Search {
  std::mutex mutex;
  std::vector<std::string> added_folders;
  std::optional<Nvrtc> found;
};

Search& search() {
  static auto* const state = new Search;  // Never destroyed: threads may compile during exit.
  return *state;
}

/// With no driver, kernels are being compiled for another machine, which is taken to be new.
int driver_major() {
  return installed_driver_version().value_or(CudaVersion{kNewestCudaMajor, 0}).major;
}

/// What to put before a library's name, in the order of trying. "" is the loader's own path.
std::vector<std::string> search_prefixes(const std::vector<std::string>& added_folders) {
  std::vector<std::string> prefixes;
  for (const std::string& folder : added_folders) {
    if (!folder.empty()) prefixes.push_back(folder + "/");
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    const std::string root = environment(variable);
    if (!root.empty()) prefixes.insert(prefixes.end(), {root + "/lib64/", root + "/lib/"});
  }
  prefixes.insert(prefixes.end(), {"", "/usr/local/cuda/lib64/"});
  return prefixes;
}

Nvrtc open_newest(const std::vector<std::string>& added_folders) {
  const int newest = std::min(driver_major(), kNewestCudaMajor);
  std::string reasons;
  for (int major = newest; major >= kOldestCudaMajor; --major) {
    for (const std::string& prefix : search_prefixes(added_folders)) {
      try {
        return Nvrtc(prefix + "libnvrtc.so." + std::to_string(major));
      } catch (const Error& error) {
        reasons += (reasons.empty() ? "" : "; ") + std::string(error.what());
      }
    }
  }
  throw SetupError("NVRTC, the kernel compiler, was not found (" + reasons + ")",
                   "Run pip install 'pagewarp[cu" + std::to_string(newest) +
                       "]', or set CUDA_HOME to a CUDA toolkit, or fill the cache elsewhere with "
                       "pagewarp precompile.");
}

Nvrtc open_chosen(const std::string& library_name) {
  try {
    return Nvrtc(library_name);
  } catch (const Error& error) {
    throw SetupError(
        std::string("NVRTC, the kernel compiler, was not found (") + error.what() + ")",
        std::string("Correct or unset ") + kLibraryVariable + ".");
  }
}

std::optional<CudaVersion> chosen_version() {
  if (environment(kLibraryVariable).empty()) return std::nullopt;
  try {
    return find_nvrtc().version();
  } catch (const SetupError&) {
    return std::nullopt;  // The cache may still serve; if not, the compile reports this.
  }
}

std::optional<CudaVersion> loaded_version() {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  return state.found ? std::optional(state.found->version()) : std::nullopt;
}

}  // namespace

void add_nvrtc_search_directory(std::string directory) {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  if (std::ranges::count(state.added_folders, directory) == 0) {
    state.added_folders.push_back(std::move(directory));
  }
}

const Nvrtc& find_nvrtc() {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  if (!state.found) {
    const std::string chosen = environment(kLibraryVariable);
    state.found = chosen.empty() ? open_newest(state.added_folders) : open_chosen(chosen);
  }
  return *state.found;
}

std::vector<CudaVersion> acceptable_compilers(std::vector<CudaVersion> versions) {
  if (const auto chosen = chosen_version()) return {*chosen};
  const int driver = driver_major();
  std::erase_if(versions, [&](CudaVersion version) { return !driver_runs(driver, version.major); });
  std::ranges::sort(versions, std::greater());
  const auto loaded = loaded_version();
  std::ranges::stable_partition(versions, [&](CudaVersion version) { return version == loaded; });
  return versions;
}

}  // namespace pagewarp

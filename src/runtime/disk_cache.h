// Compiled kernels on disk, as FOLDER/nvrtc-VERSION/KEY.kernel. docs/runtime.md gives the format.
//
// There are no locks. An entry appears whole by a rename, and a reader trusts only its checksum,
// so any number of processes and hosts may share a folder, and any of them may die at any time.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/compile.h"
#include "runtime/cuda_version.h"

namespace pagewarp {

class DiskCache {
 public:
  /// With an empty `folder`, nothing is found and nothing is stored.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// The versions of NVRTC that have a folder here.
  [[nodiscard]] std::vector<CudaVersion> compilers() const;

  /// Empty if the entry is missing, unreadable or damaged.
  [[nodiscard]] std::optional<CompiledKernel> read(const std::string& key,
                                                   CudaVersion compiler) const;

  /// Does nothing if the folder cannot be written.
  void write(const std::string& key, CudaVersion compiler, const CompiledKernel& kernel) const;

  [[nodiscard]] std::filesystem::path folder_of(CudaVersion compiler) const;
  [[nodiscard]] std::filesystem::path path_of(const std::string& key, CudaVersion compiler) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace pagewarp

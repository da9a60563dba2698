#include "runtime/disk_cache.h"

#include <charconv>
#include <string_view>
#include <system_error>

#include "core/environment.h"
#include "pagewarp/error.h"
#include "pagewarp/runtime.h"
#include "runtime/digest.h"
#include "runtime/files.h"

namespace pagewarp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "pagewarp-kernel 1 ";
constexpr std::string_view kFolderPrefix = "nvrtc-";
constexpr std::string_view kEntrySuffix = ".kernel";
constexpr std::size_t kMaxEntryBytes = 64U << 20U;

/// The number at the start of `text`, or 0.
template <class Number>
Number leading_number(std::string_view text) {
  Number number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// The checksum covers the key and the compiler too, so an entry under a wrong name is refused.
std::string header_line(const std::string& key, CudaVersion compiler, std::string_view cubin,
                        std::string_view log) {
  const Digest checksum = Digest().add(key).add(to_string(compiler)).add(cubin).add(log);
  return std::string(kFormat) + std::to_string(cubin.size()) + " " + checksum.hex() + "\n";
}

std::optional<CompiledKernel> decode(std::string_view entry, const std::string& key,
                                     CudaVersion compiler) {
  const std::size_t newline = entry.find('\n');
  if (!entry.starts_with(kFormat) || newline == std::string_view::npos) return std::nullopt;
  const std::string_view header = entry.substr(0, newline + 1);
  const std::string_view body = entry.substr(newline + 1);
  const auto cubin = body.substr(0, leading_number<std::size_t>(header.substr(kFormat.size())));
  const auto log = body.substr(cubin.size());
  if (header != header_line(key, compiler, cubin, log)) return std::nullopt;
  return CompiledKernel{.cubin = std::string(cubin), .log = std::string(log), .from_cache = true};
}

/// Whether it is named as an entry, or as the draft of one that a killed writer left.
bool is_ours(const fs::path& path) {
  const std::string name = path.filename().string();
  if (name.find_first_not_of("0123456789abcdef") != Digest::kHexDigits) return false;
  const std::string_view suffix = std::string_view(name).substr(Digest::kHexDigits);
  return suffix == kEntrySuffix || (suffix.starts_with(kEntrySuffix) && suffix.ends_with(".tmp"));
}

std::vector<fs::path> our_files(const DiskCache& cache) {
  std::vector<fs::path> files;
  for (const CudaVersion compiler : cache.compilers()) {
    for (const fs::path& path : list_folder(cache.folder_of(compiler))) {
      if (is_ours(path)) files.push_back(path);
    }
  }
  return files;
}

}  // namespace

std::vector<CudaVersion> DiskCache::compilers() const {
  std::vector<CudaVersion> versions;
  for (const fs::path& path : list_folder(folder_)) {
    const std::string name = path.filename().string();
    if (!name.starts_with(kFolderPrefix)) continue;
    const CudaVersion version{leading_number<int>(name.substr(kFolderPrefix.size())),
                              leading_number<int>(name.substr(name.find('.') + 1))};
    if (folder_of(version).filename() == name) versions.push_back(version);
  }
  return versions;
}

std::optional<CompiledKernel> DiskCache::read(const std::string& key, CudaVersion compiler) const {
  if (folder_.empty()) return std::nullopt;
  const auto entry = read_file(path_of(key, compiler), kMaxEntryBytes);
  return entry ? decode(*entry, key, compiler) : std::nullopt;
}

void DiskCache::write(const std::string& key, CudaVersion compiler,
                      const CompiledKernel& kernel) const {
  if (folder_.empty()) return;
  const std::string header = header_line(key, compiler, kernel.cubin, kernel.log);
  write_file_atomically(path_of(key, compiler), header + kernel.cubin + kernel.log);
}

fs::path DiskCache::folder_of(CudaVersion compiler) const {
  return folder_ / (std::string(kFolderPrefix) + to_string(compiler));
}

fs::path DiskCache::path_of(const std::string& key, CudaVersion compiler) const {
  return folder_of(compiler) / (key + std::string(kEntrySuffix));
}

std::string cache_directory() {
  if (std::string chosen = environment("PAGEWARP_CACHE_DIR"); !chosen.empty()) return chosen;
  // The XDG specification says to ignore a relative path.
  if (const fs::path base = environment("XDG_CACHE_HOME"); base.is_absolute()) {
    return base / "pagewarp";
  }
  const fs::path home = environment("HOME");
  return home.empty() ? "" : home / ".cache" / "pagewarp";
}

CacheUsage cache_usage() {
  CacheUsage usage;
  for (const fs::path& path : our_files(DiskCache(cache_directory()))) {
    std::error_code error;
    const auto bytes = fs::file_size(path, error);
    if (error) continue;
    usage.bytes += bytes;
    if (path.extension() == kEntrySuffix) ++usage.entries;
  }
  return usage;
}

void clear_cache() {
  const DiskCache cache(cache_directory());
  std::error_code error;
  for (const fs::path& path : our_files(cache)) {
    fs::remove(path, error);
    if (error) throw Error("clear_cache: cannot remove " + path.string() + ": " + error.message());
  }
  for (const CudaVersion compiler : cache.compilers()) {
    const fs::path folder = cache.folder_of(compiler);
    // A folder that still holds something stays.
    if (is_directory(symlink_status(folder, error))) fs::remove(folder, error);
  }
}

}  // namespace pagewarp

// The disk cache of compiled kernels. None of these functions needs a GPU or a compiler.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace pagewarp {

/// PAGEWARP_CACHE_DIR, else $XDG_CACHE_HOME/pagewarp, else $HOME/.cache/pagewarp. The folder need
/// not exist. The result is empty if none of the three variables is set; nothing is stored then.
std::string cache_directory();

struct CacheUsage {
  std::size_t entries = 0;
  std::uint64_t bytes = 0;
};

CacheUsage cache_usage();

/// Removes pagewarp's own files from the cache folder, and leaves everything else. Kernels that
/// are already loaded keep working. Throws Error if a file cannot be removed.
void clear_cache();

}  // namespace pagewarp

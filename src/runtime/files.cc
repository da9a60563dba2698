#include "runtime/files.h"

#include <cstdio>
#include <random>
#include <system_error>

namespace pagewarp {

namespace fs = std::filesystem;

std::optional<std::string> read_file(const fs::path& path, std::size_t max_bytes) {
  std::error_code error;
  const std::size_t size = fs::file_size(path, error);
  if (error || size > max_bytes) return std::nullopt;
  std::string bytes(size, '\0');
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (file == nullptr) return std::nullopt;
  const bool whole = std::fread(bytes.data(), 1, size, file) == size;
  if (std::fclose(file) != 0 || !whole) return std::nullopt;
  return bytes;
}

bool write_file_atomically(const fs::path& path, std::string_view bytes) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  // Process ids repeat across the hosts and containers that share a folder; random names do not.
  std::random_device random;
  const std::string draft =
      path.string() + "." + std::to_string(random()) + std::to_string(random()) + ".tmp";
  std::FILE* file = std::fopen(draft.c_str(), "wbxe");
  if (file == nullptr) return false;
  const bool whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  // A network file system may report a failed write only on close.
  if (std::fclose(file) == 0 && whole && std::rename(draft.c_str(), path.c_str()) == 0) return true;
  fs::remove(draft, error);
  return false;
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator item(folder, error); !error && item != fs::directory_iterator();
       item.increment(error)) {
    paths.push_back(item->path());
  }
  return paths;
}

}  // namespace pagewarp

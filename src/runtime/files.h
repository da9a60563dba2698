// Whole-file reads and writes. Failure is a result here, since a cache must shrug it off.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pagewarp {

/// Empty if `path` is not a readable regular file of at most `max_bytes`.
std::optional<std::string> read_file(const std::filesystem::path& path, std::size_t max_bytes);

/// Writes PATH.<random>.tmp and renames it, so a reader sees the old file or the whole new one.
/// Makes missing folders. Returns false, leaving no file behind, if any step fails.
bool write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

/// As much of the folder's content as can be listed.
std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

}  // namespace pagewarp

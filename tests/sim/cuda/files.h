// The files through which the host compiler and the dynamic loader are fed.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace pagewarp::sim {

/// A new, private folder that is removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] std::string path(std::string_view name) const { return root_ / name; }
  void write(std::string_view name, std::string_view bytes) const;
  [[nodiscard]] std::string read(std::string_view name) const;

 private:
  std::filesystem::path root_;
};

}  // namespace pagewarp::sim

#include "cuda/files.h"

#include <cstdlib>
#include <fstream>
#include <system_error>

#include "machine/fault.h"

namespace pagewarp::sim {

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "pagewarp-sim-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot make the folder ", name);
  root_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  remove_all(root_, ignored);
}

void TemporaryFolder::write(std::string_view name, std::string_view bytes) const {
  create_directories((root_ / name).parent_path());
  std::ofstream file(path(name), std::ios::binary);
  if (!(file << bytes).flush()) fail("cannot write ", path(name));
}

std::string TemporaryFolder::read(std::string_view name) const {
  std::string bytes(file_size(root_ / name), '\0');
  std::ifstream file(path(name), std::ios::binary);
  if (!file.read(bytes.data(), std::ssize(bytes))) fail("cannot read ", path(name));
  return bytes;
}

}  // namespace pagewarp::sim

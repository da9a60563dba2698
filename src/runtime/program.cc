#include "runtime/program.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <string_view>
#include <utility>

#include "core/environment.h"
#include "pagewarp/error.h"
#include "runtime/device_limits.h"
#include "runtime/digest.h"
#include "runtime/embedded_files.h"
#include "runtime/files.h"

namespace pagewarp {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxSourceBytes = 16U << 20U;

KernelFiles embedded_kernel_files() {
  KernelFiles files;
  for (const EmbeddedFile& file : embedded_files())
    files.text_by_name.emplace(file.name, file.text);
  return files;
}

/// Reads the headers under `folder`, and returns how many there were.
int overlay(KernelFiles& files, const fs::path& root, const fs::path& folder) {
  int count = 0;
  for (const fs::path& path : list_folder(folder)) {
    if (path.extension() != ".h" && path.extension() != ".cuh") {
      count += overlay(files, root, path);
    } else if (auto text = read_file(path, kMaxSourceBytes)) {
      files.text_by_name[path.lexically_relative(root).string()] = std::move(*text);
      ++count;
    } else {
      throw ValueError("PAGEWARP_KERNEL_DIR holds " + path.string() + ", which cannot be read");
    }
  }
  return count;
}

std::string_view skip_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t"), text.size()));
}

/// The name in each #include of `text`, whatever #if it is under; "" where a macro gives the name.
std::vector<std::string_view> included_names(std::string_view text) {
  constexpr std::string_view kDirective = "include";
  std::vector<std::string_view> names;
  for (auto at = text.find('#'); at != std::string_view::npos; at = text.find('#', at + 1)) {
    std::string_view rest = skip_blanks(text.substr(at + 1));
    if (!rest.starts_with(kDirective)) continue;
    rest = skip_blanks(rest.substr(kDirective.size()));
    const bool literal = rest.starts_with('"') || rest.starts_with('<');
    names.push_back(literal ? rest.substr(1, rest.find_first_of("\">", 1) - 1) : "");
  }
  return names;
}

/// Adds the files that `text` includes, directly or not. Returns false if one is not known by name.
bool collect_includes(std::string_view text, const KernelFiles& files,
                      std::set<std::string_view>& found) {
  return std::ranges::all_of(included_names(text), [&](std::string_view name) {
    const auto file = files.text_by_name.find(name);
    if (file == files.text_by_name.end()) return false;
    return !found.insert(name).second || collect_includes(file->second, files, found);
  });
}

std::string key_of(const Program& program) {
  Digest digest;
  digest.add(program.source.text);
  for (const std::string& option : program.options) digest.add(option);
  std::set<std::string_view> included;
  const bool traced = collect_includes(program.source.text, *program.files, included);
  for (const auto& [name, text] : program.files->text_by_name) {
    if (!traced || included.contains(name)) digest.add(name).add(text);
  }
  return digest.hex();
}

std::vector<std::string> options_for(const KernelSource& source, bool line_info) {
  std::vector<std::string> options = {
      "--gpu-architecture=sm_" + std::to_string(source.arch) +
          (source.arch == kHopperArch ? "a" : ""),
      "-DPW_FEATURE_ARCH=" + std::to_string(source.feature_arch),
      "-std=c++20",
      "-default-device",      // Headers shared with the host do not mark their constexpr functions.
      "--no-source-include",  // Or files in the working directory could stand in for ours.
      "--ptxas-options=-v",
  };
  if (line_info) options.emplace_back("-lineinfo");
  return options;
}

}  // namespace

std::shared_ptr<const KernelFiles> current_kernel_files() {
  static const auto embedded = std::make_shared<const KernelFiles>(embedded_kernel_files());
  const fs::path root = environment("PAGEWARP_KERNEL_DIR");
  if (root.empty()) return embedded;

  auto files = std::make_shared<KernelFiles>(*embedded);
  files->from_folder = true;
  int count = overlay(*files, root, root / "device");
  for (const fs::path& family : list_folder(root))
    count += overlay(*files, root, family / "kernels");
  if (count == 0) {
    throw ValueError("PAGEWARP_KERNEL_DIR is '" + root.string() +
                     "'; it must be a folder with headers under device/ or */kernels/");
  }
  return files;
}

Program make_program(const KernelSource& source, std::shared_ptr<const KernelFiles> files) {
  Program program{.source = source, .options = options_for(source, files->from_folder)};
  program.files = std::move(files);
  program.key = key_of(program);
  return program;
}

}  // namespace pagewarp

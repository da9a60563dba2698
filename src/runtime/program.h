// Everything that the compiler is given for one kernel.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/kernel_source.h"

namespace pagewarp {

/// The files that kernels may include.
struct KernelFiles {
  std::map<std::string, std::string, std::less<>> text_by_name;
  bool from_folder = false;  ///< If so, they may differ from one call to the next.
};

/// The embedded files, overlaid with those under PAGEWARP_KERNEL_DIR as they are now. Throws
/// ValueError if that is set and holds no kernel file.
std::shared_ptr<const KernelFiles> current_kernel_files();

struct Program {
  KernelSource source;
  std::shared_ptr<const KernelFiles> files;
  std::vector<std::string> options;
  std::string key;  ///< A digest of the text, the files that it includes, and the options.
};

Program make_program(const KernelSource& source, std::shared_ptr<const KernelFiles> files);

}  // namespace pagewarp

// Fetches the sample kernel in a process of its own, and prints one line about it:
//   compiled|cached DIGEST_OF_CUBIN with|without-nvrtc LOG      or      error MESSAGE
// Each argument is a folder in which to look for NVRTC.
#include <fstream>
#include <iostream>
#include <sstream>

#include "pagewarp/error.h"
#include "runtime/compile.h"
#include "runtime/digest.h"
#include "runtime/sample_kernel.h"

namespace {

bool nvrtc_is_loaded() {
  std::ostringstream maps;
  maps << std::ifstream("/proc/self/maps").rdbuf();
  return maps.str().find("libnvrtc") != std::string::npos;
}

}  // namespace

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) pagewarp::add_nvrtc_search_directory(argv[i]);
  try {
    const auto kernel = pagewarp::fetch_cubin(pagewarp::test::sample_kernel(1));
    std::cout << (kernel.from_cache ? "cached " : "compiled ")
              << pagewarp::Digest().add(kernel.cubin).hex()
              << (nvrtc_is_loaded() ? " with-nvrtc " : " without-nvrtc ") << kernel.log << '\n';
    return 0;
  } catch (const pagewarp::Error& error) {
    std::cout << "error " << error.what() << '\n';
    return 1;
  }
}

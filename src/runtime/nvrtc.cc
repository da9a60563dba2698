#include "runtime/nvrtc.h"

#include <filesystem>
#include <memory>
#include <sstream>
#include <system_error>
#include <vector>

#include "runtime/setup_error.h"
#include "runtime/shared_library.h"

namespace pagewarp {
namespace {

bool contains(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

/// The front end writes "error:" or "error #20:"; ptxas writes "error   :" or "fatal   :".
bool starts_error(const std::string& line) {
  return contains(line, "error:") || contains(line, "error #") || contains(line, "error   :") ||
         contains(line, "fatal   :");
}

/// The first error with the lines that explain it, or the start of a log that marks no error.
std::string first_error(const std::string& log) {
  constexpr std::size_t kMaxBytes = 4000;
  std::istringstream lines(log);
  std::string excerpt;
  for (std::string line; std::getline(lines, line);) {
    if (excerpt.empty()) {
      if (starts_error(line)) excerpt = line;
    } else if (line.empty() || starts_error(line)) {
      break;
    } else {
      excerpt += "\n" + line;
    }
  }
  return (excerpt.empty() ? log : excerpt).substr(0, kMaxBytes);
}

std::string compiler_needed_for(int arch) {
  if (arch == 100 || arch == 120) return "NVRTC 12.8 or later";
  if (arch == 103 || arch == 121) return "NVRTC 12.9 or later";
  return arch == 110 ? "NVRTC 13.0 or later" : "a newer NVRTC";
}

}  // namespace

Nvrtc::Nvrtc(const std::string& library_name) {
  const SharedLibrary library(library_name);
  path_ = library.path();
#define PW_BIND(name) library.bind(api_.name, #name);
  PW_NVRTC_FUNCTIONS(PW_BIND)
#undef PW_BIND
  check(api_.nvrtcVersion(&version_.major, &version_.minor), "give its version");
  load_builtins();
}

// NVRTC opens its second library by bare name, which fails in a folder that is not on the loader's
// path. A library that is already open satisfies that name.
void Nvrtc::load_builtins() const {
  const auto builtins =
      std::filesystem::path(path_).replace_filename("libnvrtc-builtins.so." + to_string(version_));
  std::error_code error;
  if (exists(builtins, error)) SharedLibrary{builtins.string()};
}

CompiledKernel Nvrtc::compile(const Program& program) const {
  std::vector<const char*> options;
  options.reserve(program.options.size() + 1);
  for (const std::string& option : program.options) options.push_back(option.c_str());
  // NVRTC's own cache would start CUDA in this process, and a hit in it skips ptxas's report.
  if (version_ >= CudaVersion{12, 9}) options.push_back("--no-cache");

  const auto destroy = [this](void* handle) { api_.nvrtcDestroyProgram(&handle); };
  const std::unique_ptr<void, decltype(destroy)> handle(create(program), destroy);
  const int result =
      api_.nvrtcCompileProgram(handle.get(), static_cast<int>(options.size()), options.data());
  const std::string log = log_of(handle.get());
  if (result != 0) fail(program.source, result, log);
  return {.cubin = cubin_of(handle.get()), .log = log};
}

void* Nvrtc::create(const Program& program) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : program.files->text_by_name) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  void* handle = nullptr;
  check(api_.nvrtcCreateProgram(&handle, program.source.text.c_str(),
                                (program.source.entry + ".cu").c_str(),
                                static_cast<int>(names.size()), texts.data(), names.data()),
        "create a program");
  return handle;
}

std::string Nvrtc::log_of(void* handle) const {
  std::size_t bytes = 0;
  check(api_.nvrtcGetProgramLogSize(handle, &bytes), "measure its log");
  std::string log(bytes + 1, '\0');
  check(api_.nvrtcGetProgramLog(handle, log.data()), "give its log");
  log.resize(log.find('\0'));
  return log;
}

std::string Nvrtc::cubin_of(void* handle) const {
  std::size_t bytes = 0;
  check(api_.nvrtcGetCUBINSize(handle, &bytes), "measure the cubin");
  std::string cubin(bytes, '\0');
  check(api_.nvrtcGetCUBIN(handle, cubin.data()), "give the cubin");
  return cubin;
}

void Nvrtc::check(int result, const char* action) const {
  if (result == 0) return;
  throw Error(path_ + " failed to " + action + ": " + api_.nvrtcGetErrorString(result));
}

void Nvrtc::fail(const KernelSource& source, int result, const std::string& log) const {
  const std::string compiler = "NVRTC " + to_string(version_);
  const std::string target = "sm_" + std::to_string(source.arch);
  if (result == kNvrtcInvalidOption && contains(log, "gpu-architecture")) {
    throw SetupError(compiler + " (" + path_ + ") cannot compile for " + target,
                     "Install " + compiler_needed_for(source.arch) + ".");
  }
  throw Error("kernel " + source.entry + " did not compile for " + target + " with " + compiler +
              ":\n" + (log.empty() ? api_.nvrtcGetErrorString(result) : first_error(log)) +
              "\nIts config:\n" + source.text);
}

}  // namespace pagewarp

// NVRTC's entry points, on the host compiler.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "build_config.h"
#include "cuda/cubin.h"
#include "cuda/export.h"
#include "cuda/files.h"
#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

constexpr int kNvrtcSuccess = 0;
constexpr int kNvrtcCompilationError = 6;

struct Program {
  std::string name;
  std::string text;
  std::map<std::string, std::string> headers;
  std::string log;
  std::string cubin;
};

Program& program_of(void* handle) { return *static_cast<Program*>(handle); }

/// A kernel is linked against this library, which the loader then finds already open.
std::string own_path() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(&own_path), &info) == 0)
    fail("cannot find the simulator's own file");
  return info.dli_fname;
}

/// Returns whether the command succeeded.
bool run_command(std::vector<std::string> words, const std::string& log_path) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log_path.c_str(), O_WRONLY | O_CREAT,
                                   0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot start ", words[0], ": ", std::strerror(error));

  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) fail("lost track of ", words[0], ": ", std::strerror(errno));
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

std::string without(std::string text, const std::string& part) {
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at))
    text.erase(at, part.size());
  return text;
}

int target_arch(std::span<const char* const> options) {
  constexpr std::string_view kPrefix = "--gpu-architecture=sm_";
  for (const std::string_view option : options) {
    if (option.starts_with(kPrefix)) return std::stoi(std::string(option.substr(kPrefix.size())));
  }
  fail("no option names an architecture");
}

std::vector<std::string> compile_command(const TemporaryFolder& folder, const std::string& source,
                                         std::span<const char* const> options) {
  std::vector<std::string> words{kCompiler};
  words.insert(words.end(), kCompilerFlags.begin(), kCompilerFlags.end());
  for (const std::string_view option : options) {
    if (option.starts_with("-D")) words.emplace_back(option);
  }
  words.insert(words.end(),
               {text("-I", kModelFolder), "-include", text(kModelFolder, "/sim/builtins.h"),
                "-I" + folder.path("headers"), "-ffile-prefix-map=" + folder.path("") + "=",
                "-ffile-prefix-map=" + folder.path("headers/") + "=", "-x", "c++",
                folder.path(source), "-x", "none", own_path(), "-o", folder.path("kernel.so")});
  return words;
}

bool compile(Program& program, std::span<const char* const> options) {
  const TemporaryFolder folder;
  folder.write(program.name, program.text);
  for (const auto& [name, header] : program.headers) {
    if (!name.starts_with("device/ptx/")) folder.write("headers/" + name, header);
  }
  const bool built =
      run_command(compile_command(folder, program.name, options), folder.path("log"));
  program.log = without(without(folder.read("log"), folder.path("headers/")), folder.path(""));
  if (!built) return false;

  const std::string object = folder.read("kernel.so");
  const CubinHeader header{
      .model_version = kModelVersion, .arch = target_arch(options), .object_bytes = object.size()};
  program.cubin = std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + object;
  return true;
}

}  // namespace

// The kernel cache is keyed by this version, so a changed model never meets an older object.
PAGEWARP_SIM_EXPORT int nvrtcVersion(int* major, int* minor) {
  *major = kCudaMajor;
  *minor = kModelVersion;
  return kNvrtcSuccess;
}

PAGEWARP_SIM_EXPORT const char* nvrtcGetErrorString(int result) {
  return result == kNvrtcSuccess ? "NVRTC_SUCCESS" : "NVRTC_ERROR_COMPILATION";
}

PAGEWARP_SIM_EXPORT int nvrtcCreateProgram(void** handle, const char* source, const char* name,
                                           int count, const char* const* headers,
                                           const char* const* header_names) {
  auto* program = new Program{.name = name != nullptr ? name : "program.cu", .text = source};
  for (int i = 0; i < count; ++i) program->headers.emplace(header_names[i], headers[i]);
  *handle = program;
  return kNvrtcSuccess;
}

PAGEWARP_SIM_EXPORT int nvrtcCompileProgram(void* handle, int count, const char* const* options) {
  Program& program = program_of(handle);
  try {
    if (compile(program, std::span(options, count))) return kNvrtcSuccess;
  } catch (const std::exception& error) {
    program.log = text("simulator error: ", error.what());
  }
  return kNvrtcCompilationError;
}

PAGEWARP_SIM_EXPORT int nvrtcGetProgramLogSize(void* handle, std::size_t* bytes) {
  *bytes = program_of(handle).log.size() + 1;
  return kNvrtcSuccess;
}

PAGEWARP_SIM_EXPORT int nvrtcGetProgramLog(void* handle, char* out) {
  const std::string& log = program_of(handle).log;
  std::memcpy(out, log.c_str(), log.size() + 1);
  return kNvrtcSuccess;
}

PAGEWARP_SIM_EXPORT int nvrtcGetCUBINSize(void* handle, std::size_t* bytes) {
  *bytes = program_of(handle).cubin.size();
  return kNvrtcSuccess;
}

PAGEWARP_SIM_EXPORT int nvrtcGetCUBIN(void* handle, char* out) {
  const std::string& cubin = program_of(handle).cubin;
  cubin.copy(out, cubin.size());
  return kNvrtcSuccess;
}

PAGEWARP_SIM_EXPORT int nvrtcDestroyProgram(void** handle) {
  delete &program_of(*handle);
  *handle = nullptr;
  return kNvrtcSuccess;
}

}  // namespace pagewarp::sim

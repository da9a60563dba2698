// Runs fetcher.cc, for tests of what is decided once in each process or shared between several.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/temporary_folder.h"

namespace pagewarp::test {

inline std::string content_of(const std::filesystem::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

/// It starts at once, in the environment as it is then.
class FetcherProcess {
 public:
  explicit FetcherProcess(std::vector<std::string> nvrtc_folders = {}) {
    std::string program = PW_FETCHER_PATH;
    std::vector<char*> arguments = {program.data()};
    for (std::string& folder : nvrtc_folders) arguments.push_back(folder.data());
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output_.c_str(), O_WRONLY | O_CREAT,
                                     0600);
    const int error =
        posix_spawn(&id_, program.c_str(), &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) throw std::runtime_error("cannot start " + program);
  }

  /// Waits for its end, and returns what it printed.
  std::string output() {
    waitpid(id_, nullptr, 0);
    return content_of(output_);
  }

  /// Kills it once it has loaded the compiler. Returns false if it ended by itself first.
  bool kill_while_compiling() {
    const std::string maps = "/proc/" + std::to_string(id_) + "/maps";
    while (content_of(maps).find("libnvrtc-builtins") == std::string::npos) {
      if (waitpid(id_, nullptr, WNOHANG) != 0) return false;
      usleep(1000);
    }
    kill(id_, SIGKILL);
    int status = 0;
    waitpid(id_, &status, 0);
    return WIFSIGNALED(status);
  }

 private:
  TemporaryFolder folder_;
  std::filesystem::path output_ = folder_.path() / "output";
  pid_t id_ = 0;
};

}  // namespace pagewarp::test

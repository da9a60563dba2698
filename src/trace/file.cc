#include "trace/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <mutex>
#include <system_error>
#include <unordered_set>
#include <utility>

#include "core/environment.h"
#include "core/per_process.h"
#include "pagewarp/error.h"

namespace pagewarp::trace {
namespace {

/// Sizes change at nearly every step of a server. Half of the lines are therefore kept for calls of
/// a new kind, which may need a new kernel.
constexpr std::size_t kMaxLines = 8192;
constexpr std::size_t kMaxLinesOfAnyKind = kMaxLines / 2;

/// Returns an errno, or 0. One `write` in append mode keeps the lines of processes from mixing.
int append_to_file(const std::string& line) {
  constexpr int kFlags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK;
  const int file = ::open(path().c_str(), kFlags, 0666);  // NOLINT(*-vararg)
  if (file < 0) return errno;
  const ssize_t written = ::write(file, line.data(), line.size());
  int error = written < 0 ? errno : 0;
  if (error == 0 && std::cmp_not_equal(written, line.size())) error = ENOSPC;
  if (::close(file) != 0 && error == 0) error = errno;
  return error;
}

class Writer {
 public:
  void write(const std::string& kind, const std::string& sizes, int version) {
    const std::string members = kind + ',' + sizes;
    const std::size_t kind_hash = std::hash<std::string>{}(kind);
    const std::size_t line_hash = std::hash<std::string>{}(members);
    const std::scoped_lock lock(mutex_);
    if (failed_ || lines_.contains(line_hash)) return;
    const bool is_new_kind = !kinds_.contains(kind_hash);
    if (lines_.size() < (is_new_kind ? kMaxLines : kMaxLinesOfAnyKind)) {
      append(members, version);
      lines_.insert(line_hash);
      kinds_.insert(kind_hash);
    } else if (!std::exchange(is_new_kind ? lost_kinds_ : lost_sizes_, true)) {
      append(is_new_kind ? R"("op":"full","lost":"kinds")" : R"("op":"full","lost":"sizes")", 1);
    }
  }

 private:
  void append(const std::string& members, int version) {
    const int error =
        append_to_file(R"({"version":)" + std::to_string(version) + ',' + members + "}\n");
    if (error == 0) return;
    failed_ = true;
    throw Error("PAGEWARP_TRACE is " + path() + ", which cannot be written (" +
                std::generic_category().message(error) +
                "); this call did not run, and later ones run without a trace");
  }

  std::mutex mutex_;
  std::unordered_set<std::size_t> lines_;
  std::unordered_set<std::size_t> kinds_;
  bool lost_sizes_ = false;
  bool lost_kinds_ = false;
  bool failed_ = false;
};

std::string absolute_or_same(const std::string& name) {
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(name, error);
  return name.empty() || error ? name : absolute.string();
}

}  // namespace

const std::string& path() {
  // Never destroyed, as other threads may go on calling while the process exits.
  static const auto* const name = new std::string(absolute_or_same(environment("PAGEWARP_TRACE")));
  return *name;
}

void write(const std::string& kind, const std::string& sizes, int version) {
  per_process<Writer>().write(kind, sizes, version);
}

}  // namespace pagewarp::trace

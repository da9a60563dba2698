#include "cuda/state.h"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "machine/fault.h"

namespace pagewarp::sim {
namespace {

thread_local cu::Result latest_failure = cu::kSuccess;
thread_local std::string latest_report;

}  // namespace

cu::Result driver_call(cu::Result on_fault, const std::function<void(DriverState&)>& body) {
  static std::mutex mutex;
  static auto* const state = new DriverState;  // Never destroyed: memory may be freed during exit.
  const std::lock_guard lock(mutex);
  try {
    body(*state);
    return cu::kSuccess;
  } catch (const std::exception& error) {
    latest_report = error.what();
    return latest_failure = on_fault;
  }
}

const char* report_for(cu::Result result) {
  return result == latest_failure ? latest_report.c_str() : nullptr;
}

std::vector<Context*>& context_stack() {
  thread_local std::vector<Context*> stack;
  return stack;
}

int current_device() {
  if (context_stack().empty()) fail("this thread has no current context");
  return context_stack().back()->device;
}

int setting(const char* name, int fallback, int least) {
  const char* digits = std::getenv(name);
  if (digits == nullptr || *digits == '\0') return fallback;
  const char* end = digits + std::strlen(digits);
  int value = 0;
  const auto [stop, error] = std::from_chars(digits, end, value);
  if (error != std::errc{} || stop != end || value < least) {
    fail(name, " is '", digits, "'; it must be a whole number of at least ", least);
  }
  return value;
}

}  // namespace pagewarp::sim

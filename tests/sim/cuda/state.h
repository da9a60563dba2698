// What the driver's entry points share. One lock covers it all, so one call runs at a time.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "machine/global_memory.h"
#include "machine/launch.h"
#include "machine/random.h"
#include "runtime/driver_types.h"

namespace pagewarp::sim {

inline constexpr cu::Result kInvalidValue = 1;
inline constexpr cu::Result kOutOfMemory = 2;
inline constexpr cu::Result kInvalidDevice = 101;
inline constexpr cu::Result kInvalidImage = 200;
inline constexpr cu::Result kInvalidContext = 201;
inline constexpr cu::Result kNotFound = 500;
inline constexpr cu::Result kLaunchFailed = 719;

struct Gpu {
  int arch = 0;
  int sms = 0;
  int shared_bytes_per_sm = 0;

  [[nodiscard]] int shared_bytes_per_block() const { return shared_bytes_per_sm - 1024; }
};

/// A device's primary context.
struct Context {
  int device;
};

struct Module {
  void* library;
  int device;
};

struct Function {
  std::string name;
  const KernelEntry* kernel;
  int device;
  int max_shared_bytes = 48 << 10;
};

struct DriverState {
  Gpu gpu;  ///< All devices are alike. cuInit fills this in.
  std::vector<Context> contexts;
  GlobalMemory memory;
  std::deque<Module> modules;
  std::deque<Function> functions;
  std::map<std::pair<int, cu::Handle>, InFlight> streams;  ///< By device and handle.
  u32 launches = 0;
  std::optional<int> seed;
  Random random{0};
};

/// Runs `body` under the lock. If it throws, this returns `on_fault`, whose text is the report.
cu::Result driver_call(cu::Result on_fault, const std::function<void(DriverState&)>& body);

/// This thread's latest report, if that call returned `result`; else null.
const char* report_for(cu::Result result);

/// This thread's contexts. The last is current.
std::vector<Context*>& context_stack();

/// The device of the current context. Throws Fault if there is none.
int current_device();

/// An environment variable. Throws Fault unless it is unset or a whole number of at least `least`.
int setting(const char* name, int fallback, int least);

}  // namespace pagewarp::sim

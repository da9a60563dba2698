#include "runtime/compile.h"

#include <future>
#include <map>
#include <mutex>

#include "core/per_process.h"
#include "pagewarp/runtime.h"
#include "runtime/disk_cache.h"
#include "runtime/nvrtc_search.h"
#include "runtime/program.h"

namespace pagewarp {
namespace {

/// The fetches that some thread is doing now, by key.
struct FetchesUnderWay {
  std::mutex mutex;
  std::map<std::string, std::shared_future<CompiledKernel>> by_key;
};

CompiledKernel read_or_compile(const Program& program) {
  const DiskCache cache(cache_directory());
  for (const CudaVersion compiler : acceptable_compilers(cache.compilers())) {
    if (auto kernel = cache.read(program.key, compiler)) return std::move(*kernel);
  }
  const Nvrtc& nvrtc = find_nvrtc();
  CompiledKernel kernel = nvrtc.compile(program);
  cache.write(program.key, nvrtc.version(), kernel);
  return kernel;
}

}  // namespace

CompiledKernel fetch_cubin(const KernelSource& source) {
  return fetch_cubin(make_program(source, current_kernel_files()));
}

CompiledKernel fetch_cubin(const Program& program) {
  auto& fetches = per_process<FetchesUnderWay>();
  std::packaged_task<CompiledKernel()> task([&] { return read_or_compile(program); });
  std::unique_lock lock(fetches.mutex);
  const auto [slot, is_first] = fetches.by_key.try_emplace(program.key, task.get_future());
  const std::shared_future<CompiledKernel> result = slot->second;
  lock.unlock();
  if (is_first) {
    task();
    lock.lock();
    fetches.by_key.erase(slot);
    lock.unlock();
  }
  CompiledKernel kernel = result.get();
  kernel.from_cache = kernel.from_cache || !is_first;
  return kernel;
}

}  // namespace pagewarp

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <latch>
#include <list>
#include <thread>

#include "pagewarp/runtime.h"
#include "runtime/compiler_fixture.h"
#include "runtime/digest.h"
#include "runtime/fetcher_process.h"
#include "runtime/files.h"
#include "runtime/sample_kernel.h"

namespace pagewarp::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::StartsWith;

void put(const fs::path& path, const std::string& content) {
  ASSERT_TRUE(write_file_atomically(path, content));
}

std::string digest_of(const CompiledKernel& kernel) { return Digest().add(kernel.cubin).hex(); }

class Cache : public CompilerFixture {
 protected:
  [[nodiscard]] fs::path entry_of(const KernelSource& source) const {
    return cache_.path() / ("nvrtc-" + to_string(find_nvrtc().version())) /
           (make_program(source, current_kernel_files()).key + ".kernel");
  }

  void expect_rebuilt(const std::string& cubin) const {
    const CompiledKernel rebuilt = fetch_cubin(kernel_);
    EXPECT_FALSE(rebuilt.from_cache);
    EXPECT_EQ(rebuilt.cubin, cubin);
    EXPECT_TRUE(fetch_cubin(kernel_).from_cache);
  }

  KernelSource kernel_ = sample_kernel(1);
};

TEST_F(Cache, GivesBackTheCubinAndTheLog) {
  const CompiledKernel first = fetch_cubin(kernel_);
  const CompiledKernel second = fetch_cubin(kernel_);
  EXPECT_FALSE(first.from_cache);
  EXPECT_TRUE(second.from_cache);
  EXPECT_THAT(first.cubin, StartsWith("\177ELF"));
  EXPECT_EQ(second.cubin, first.cubin);
  EXPECT_EQ(second.log, first.log);
  EXPECT_EQ(cache_usage().entries, 1U);
  EXPECT_EQ(cache_usage().bytes, fs::file_size(entry_of(kernel_)));
}

TEST_F(Cache, RebuildsAnEntryOfTheWrongLength) {
  const std::string cubin = fetch_cubin(kernel_).cubin;
  const std::string entry = content_of(entry_of(kernel_));
  const std::size_t size = entry.size();
  for (const std::size_t length : {0UL, 18UL, size / 2, size - 1, size + 1, 1UL << 36U}) {
    SCOPED_TRACE(length);
    put(entry_of(kernel_), entry);  // A rebuilt one may differ in size: its log has a timing.
    fs::resize_file(entry_of(kernel_), length);
    expect_rebuilt(cubin);
  }
}

TEST_F(Cache, RebuildsAnEntryWithAChangedByte) {
  const std::string cubin = fetch_cubin(kernel_).cubin;
  const std::string entry = content_of(entry_of(kernel_));
  // The format's version, the cubin's size, the checksum, the cubin and the log.
  for (const std::size_t at : {16UL, 19UL, 40UL, entry.size() / 2, entry.size() - 2}) {
    SCOPED_TRACE(at);
    std::string damaged = entry;
    damaged[at] ^= 1;
    put(entry_of(kernel_), damaged);
    expect_rebuilt(cubin);
  }
}

TEST_F(Cache, RebuildsAnEntryThatHoldsAnotherKernel) {
  const std::string cubin = fetch_cubin(kernel_).cubin;
  EXPECT_NE(fetch_cubin(sample_kernel(2)).cubin, cubin);
  fs::rename(entry_of(sample_kernel(2)), entry_of(kernel_));
  expect_rebuilt(cubin);
}

TEST_F(Cache, AFolderThatCannotBeMadeCostsOnlyTime) {
  const std::string cubin = fetch_cubin(kernel_).cubin;
  // Permissions do not stop root, but nobody can make a folder inside a file.
  const ScopedVariable folder("PAGEWARP_CACHE_DIR", entry_of(kernel_) / "cache");
  for (int i = 0; i < 2; ++i) {
    const CompiledKernel kernel = fetch_cubin(kernel_);
    EXPECT_FALSE(kernel.from_cache);
    EXPECT_EQ(kernel.cubin, cubin);
  }
  EXPECT_EQ(cache_usage().entries, 0U);
}

TEST_F(Cache, AFailedWriteLeavesNoDraft) {
  fs::create_directories(entry_of(kernel_));
  EXPECT_THAT(fetch_cubin(kernel_).cubin, StartsWith("\177ELF"));
  EXPECT_EQ(list_folder(entry_of(kernel_).parent_path()).size(), 1U);
}

TEST_F(Cache, NoticesAChangedHeaderWithAnOlderTimestamp) {
  const TemporaryFolder sources;
  const ScopedVariable folder("PAGEWARP_KERNEL_DIR", sources.path());
  const fs::path inner = sources.path() / "device/inner.h";
  put(sources.path() / "family/kernels/outer.cuh", "  #  include \"device/inner.h\"\n");
  put(inner, "constexpr int kInner = 5;\n");
  kernel_.text.replace(kernel_.text.find("= 1;"), 4, "= kInner;");
  kernel_.text.insert(0, "#include \"family/kernels/outer.cuh\"\n");
  const CompiledKernel before = fetch_cubin(kernel_);

  put(sources.path() / "device/unrelated.h", "#error never included\n");
  EXPECT_TRUE(fetch_cubin(kernel_).from_cache);

  const auto written = fs::last_write_time(inner);
  put(inner, "constexpr int kInner = 6;\n");
  fs::last_write_time(inner, written - std::chrono::hours(24));
  const CompiledKernel after = fetch_cubin(kernel_);
  EXPECT_FALSE(after.from_cache);
  EXPECT_NE(after.cubin, before.cubin);
}

TEST_F(Cache, NoticesAChangedHeaderThatAMacroNames) {
  const TemporaryFolder sources;
  const ScopedVariable folder("PAGEWARP_KERNEL_DIR", sources.path());
  kernel_.text.insert(0, "#define HEADER \"device/hidden.h\"\n#include HEADER\n");
  for (const char* content : {"// one\n", "// two\n"}) {
    put(sources.path() / "device/hidden.h", content);
    EXPECT_FALSE(fetch_cubin(kernel_).from_cache);
  }
}

TEST_F(Cache, TargetsNeverShareAnEntry) {
  KernelSource ampere_on_hopper = kernel_;
  ampere_on_hopper.feature_arch = 80;
  for (const KernelSource& source : {kernel_, ampere_on_hopper, sample_kernel(1, 80)}) {
    EXPECT_FALSE(fetch_cubin(source).from_cache);
  }
  EXPECT_EQ(cache_usage().entries, 3U);
}

TEST_F(Cache, ThreadsShareOneCompile) {
  constexpr int kThreads = 8;
  std::atomic<int> compiles = 0;
  std::latch start(kThreads);
  {
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        start.arrive_and_wait();
        const CompiledKernel kernel = fetch_cubin(kernel_);
        EXPECT_THAT(kernel.cubin, StartsWith("\177ELF"));
        if (!kernel.from_cache) ++compiles;
      });
    }
  }
  EXPECT_EQ(compiles, 1);
}

TEST_F(Cache, SixteenProcessesFinishAlthoughOneIsKilled) {
  std::list<FetcherProcess> survivors(15);
  // The victim may find the entry and end early, in which case the race starts over.
  for (int attempt = 0; !FetcherProcess().kill_while_compiling(); ++attempt) {
    ASSERT_LT(attempt, 20);
    clear_cache();
  }
  std::vector<std::string> outputs;
  for (FetcherProcess& process : survivors) outputs.push_back(process.output());
  outputs.push_back(FetcherProcess().output());

  const CompiledKernel kernel = fetch_cubin(kernel_);
  EXPECT_TRUE(kernel.from_cache);
  EXPECT_THAT(outputs, testing::Each(HasSubstr(digest_of(kernel))));
  EXPECT_EQ(cache_usage().entries, 1U);
}

TEST_F(Cache, AFullReadOnlyCacheNeedsNoCompiler) {
  const auto served = StartsWith("cached " + digest_of(fetch_cubin(kernel_)) + " without-nvrtc");
  const fs::path folder = entry_of(kernel_).parent_path();
  const auto written = fs::last_write_time(folder);
  fs::permissions(folder, fs::perms::owner_read | fs::perms::owner_exec);
  for (const fs::path& compiler : {fs::path(), cache_.path() / "missing.so"}) {
    const ScopedVariable variable("PAGEWARP_NVRTC_LIBRARY", compiler);
    EXPECT_THAT(FetcherProcess().output(), served);
  }
  EXPECT_EQ(fs::last_write_time(folder), written);
  fs::permissions(folder, fs::perms::owner_all);
}

TEST_F(Cache, ClearingRemovesOnlyOurFiles) {
  fetch_cubin(kernel_);
  const fs::path entry = entry_of(kernel_);
  const fs::path draft = entry.string() + ".123.tmp";
  const std::vector<fs::path> others = {cache_.path() / "notes.txt", entry.string() + ".backup",
                                        entry.parent_path() / "mine.kernel",
                                        cache_.path() / "nvrtc-saved" / entry.filename()};
  put(draft, "half an entry");
  for (const fs::path& path : others) put(path, "not pagewarp's");
  EXPECT_EQ(cache_usage().entries, 1U);

  clear_cache();
  EXPECT_FALSE(exists(entry));
  EXPECT_FALSE(exists(draft));
  for (const fs::path& path : others) EXPECT_TRUE(exists(path)) << path;
  EXPECT_EQ(cache_usage().bytes, 0U);
}

TEST(CacheDirectory, FollowsTheVariablesInOrder) {
  const auto folder_for = [](const char* ours, const char* xdg, const char* home) {
    const ScopedVariable first("PAGEWARP_CACHE_DIR", ours);
    const ScopedVariable second("XDG_CACHE_HOME", xdg);
    const ScopedVariable third("HOME", home);
    return cache_directory();
  };
  EXPECT_EQ(folder_for("/ours", "/xdg", "/me"), "/ours");
  EXPECT_EQ(folder_for("", "/xdg", "/me"), "/xdg/pagewarp");
  EXPECT_EQ(folder_for("", "relative", "/me"), "/me/.cache/pagewarp");
  EXPECT_EQ(folder_for("", "", ""), "");
}

}  // namespace
}  // namespace pagewarp::test

// The reader of cache entries, on the stored sample of version 1 and on damaged copies of it.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <random>
#include <string>

#include "runtime/disk_cache.h"
#include "runtime/files.h"
#include "support/temporary_folder.h"

namespace pagewarp::test {
namespace {

namespace fs = std::filesystem;
using std::string_literals::operator""s;

constexpr CudaVersion kCompiler{13, 0};
constexpr std::size_t kLimit = 64U << 20U;

long peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss >> 10;
}

class CacheEntry : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_FALSE(sample_.empty());
    fs::create_directories(path_.parent_path());
    alarm(60);
  }
  void TearDown() override { alarm(0); }

  [[nodiscard]] std::optional<CompiledKernel> read(const std::string& entry) const {
    EXPECT_TRUE(write_file_atomically(path_, entry));
    return cache_.read(key_, kCompiler);
  }

  std::string sample_ = read_file(fs::path(PW_SAMPLES) / "cache-v1.kernel", kLimit).value_or("");
  std::string key_ = "0123456789abcdef0123456789abcdef";
  TemporaryFolder folder_;
  DiskCache cache_{folder_.path()};
  fs::path path_ = folder_.path() / "nvrtc-13.0" / (key_ + ".kernel");
};

TEST_F(CacheEntry, OfVersion1OpensAndIsWrittenTheSame) {
  const CompiledKernel kernel = read(sample_).value_or(CompiledKernel{});
  EXPECT_EQ(kernel.cubin, "\177ELF\0\n\r\xff not a real cubin"s);
  EXPECT_EQ(kernel.log, "ptxas info: Used 8 registers\n");
  fs::remove(path_);
  cache_.write(key_, kCompiler, kernel);
  EXPECT_EQ(read_file(path_, kLimit), sample_);
}

TEST_F(CacheEntry, IsAMissAfterAnyChange) {
  constexpr std::array kPieces{"",   "0",  "1",          "2",  "-1",   " ",
                               "\n", "\r", "4294967296", "+9", "\xff", "99999999999999999999999"};
  // NOLINTNEXTLINE(bugprone-random-generator-seed,cert-msc32-c,cert-msc51-cpp)
  std::mt19937 random(0);
  for (int round = 0; round < 2000; ++round) {
    std::string entry = sample_;
    // Half of the changes fall on the version and the size of the cubin.
    const std::size_t at = round % 2 == 0 ? 15 + (random() % 7) : random() % entry.size();
    const std::size_t removed = round % 16 == 1 ? entry.size() : random() % 3;
    entry.replace(at, removed, kPieces.at(random() % kPieces.size()));
    ASSERT_EQ(read(entry).has_value(), entry == sample_) << entry;
  }
}

TEST_F(CacheEntry, IsReadUpToItsLimit) {
  const std::size_t header = "pagewarp-kernel 1 0 \n"s.size() + 32;
  for (const std::size_t size : {kLimit, kLimit + 1}) {
    cache_.write(key_, kCompiler, {.log = std::string(size - header, 'x')});
    ASSERT_EQ(fs::file_size(path_), size);
    EXPECT_EQ(cache_.read(key_, kCompiler).has_value(), size == kLimit);
  }
}

TEST_F(CacheEntry, FarOverItsLimitIsNotLoaded) {
  ASSERT_TRUE(read(sample_));
  fs::resize_file(path_, 1UL << 31U);
  const long before = peak_mib();
  EXPECT_FALSE(cache_.read(key_, kCompiler));
  EXPECT_LT(peak_mib() - before, 16);
}

TEST_F(CacheEntry, IsAMissIfItIsAPipeAFolderOrALoopOfLinks) {
  ASSERT_EQ(mkfifo(path_.c_str(), S_IRUSR | S_IWUSR), 0);
  EXPECT_FALSE(cache_.read(key_, kCompiler));
  fs::remove(path_);
  fs::create_directory(path_);
  EXPECT_FALSE(cache_.read(key_, kCompiler));
  fs::remove(path_);
  fs::create_symlink(path_, path_);
  EXPECT_FALSE(cache_.read(key_, kCompiler));
}

}  // namespace
}  // namespace pagewarp::test

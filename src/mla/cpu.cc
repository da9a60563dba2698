#include "mla/cpu.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "attention/cpu_requests.h"
#include "core/host_memory.h"
#include "core/threads.h"
#include "mla/cpu_tile.h"

namespace pagewarp::mla {
namespace {

class CpuBackend final : public Backend {
 public:
  void schedule(const attn::BatchIndex& batch, bool /*causal*/, Stream /*stream*/) override {
    requests_ = attn::kept_requests(batch, faults_);
  }

  void run(const Run& run, Stream /*stream*/) override {
    const std::vector<CpuTile> tiles = tiles_of(run.problem);
    std::atomic<u32> faults = 0;
    parallel_for(std::ssize(tiles), [&](std::int64_t i) { faults |= attend_tile(run, tiles[i]); });
    faults_ |= faults;
  }

  Status take_status(Stream /*stream*/) override { return std::exchange(faults_, 0); }

 private:
  std::vector<CpuTile> tiles_of(const Problem& problem) {
    std::vector<CpuTile> tiles;
    for (const auto& [request, index] : requests_) {
      if (request.query_len > problem.query_tokens - request.query_start) {
        faults_ |= attn::kBadQueryRange;
        continue;
      }
      // Last rows first: they see the most keys, and threads should end on short tiles.
      const int rows = request.query_len * problem.heads.value;
      for (int tile = ceil_div(rows, kCpuTileRows) - 1; tile >= 0; --tile) {
        tiles.push_back({request, tile * kCpuTileRows, false});
      }
    }
    return tiles;
  }

  std::vector<attn::KeptRequest> requests_;
  u32 faults_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

void run_sparse_on_cpu(const SparseRun& sparse) {
  const Problem& problem = sparse.run.problem;
  const Slots& slots = problem.slots;
  const int token_tiles = ceil_div(problem.heads.value, kCpuTileRows);
  std::atomic<u32> faults = 0;
  parallel_for(std::int64_t{problem.query_tokens} * token_tiles, [&](std::int64_t index) {
    const int token = static_cast<int>(index / token_tiles);
    const int count = slots.counts == nullptr ? slots.width : slots.counts[token];
    const attn::Request request{.pages = slots.entries + (token * slots.stride),
                                .kv_len = std::clamp(count, 0, slots.width),
                                .query_start = token,
                                .query_len = 1};
    const int first_row = static_cast<int>(index % token_tiles) * kCpuTileRows;
    faults |= attend_tile(sparse.run, {request, first_row, true});
  });
  report(sparse.status, faults);
}

}  // namespace pagewarp::mla

// One step of a server: a prefill, a decode and a verification share a paged cache and one call.
#include <pagewarp/attention.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "device_memory.h"

namespace {

using pagewarp::DType;
using BFloat16 = std::uint16_t;

constexpr int kQueryHeads = 8;
constexpr int kKvHeads = 2;
constexpr int kHeadDim = 128;
constexpr int kPageSize = 16;
constexpr int kRequests = 3;
constexpr int kTableWidth = 40;
constexpr int kCachePages = kRequests * kTableWidth;
constexpr int kTokens = 105;

float widen(BFloat16 value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

std::vector<BFloat16> random_rows(std::size_t rows, std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<BFloat16> values(rows * kHeadDim);
  for (BFloat16& value : values) {
    value = static_cast<BFloat16>(std::bit_cast<std::uint32_t>(normal(random)) >> 16);
  }
  return values;
}

struct Batch {
  std::vector<int> query_indptr = {0, 100, 101, kTokens};
  std::vector<int> kv_lens = {100, 613, 250};
  std::vector<int> block_table = std::vector<int>(kCachePages);
  std::vector<BFloat16> q;
  std::vector<BFloat16> k;
  std::vector<BFloat16> v;
};

Batch make_batch() {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): runs should repeat.
  Batch batch;
  std::iota(batch.block_table.begin(), batch.block_table.end(), 0);
  std::shuffle(batch.block_table.begin(), batch.block_table.end(), random);
  batch.q = random_rows(std::size_t{kTokens} * kQueryHeads, random);
  batch.k = random_rows(std::size_t{kCachePages} * kPageSize * kKvHeads, random);
  batch.v = random_rows(std::size_t{kCachePages} * kPageSize * kKvHeads, random);
  return batch;
}

std::vector<BFloat16> attend(const Batch& batch, Memory& memory) {
  // Once, at start-up.
  const pagewarp::AttentionSpec spec{.device = memory.device(),
                                     .dtype = DType::kBFloat16,
                                     .query_heads = kQueryHeads,
                                     .kv_heads = kKvHeads,
                                     .head_dim = kHeadDim,
                                     .page_size = kPageSize,
                                     .max_requests = 16,
                                     .max_query_tokens = 512};
  const std::vector<std::uint8_t> bytes(pagewarp::attention_workspace_size(spec).preferred);
  pagewarp::AttentionPlan plan(spec, memory.upload(bytes, DType::kUInt8, {std::ssize(bytes)}));

  // Once a step.
  plan.schedule(
      memory.upload(batch.query_indptr, DType::kInt32, {kRequests + 1}),
      pagewarp::BlockTable{
          .pages = memory.upload(batch.block_table, DType::kInt32, {kRequests, kTableWidth}),
          .kv_lens = memory.upload(batch.kv_lens, DType::kInt32, {kRequests})});

  // Once a layer.
  std::vector<BFloat16> out(batch.q.size());
  const pagewarp::AttentionTensors tensors{
      .q = memory.upload(batch.q, spec.dtype, {kTokens, kQueryHeads, kHeadDim}),
      .k = memory.upload(batch.k, spec.dtype, {kCachePages, kPageSize, kKvHeads, kHeadDim}),
      .v = memory.upload(batch.v, spec.dtype, {kCachePages, kPageSize, kKvHeads, kHeadDim}),
      .out = memory.upload(out, spec.dtype, {kTokens, kQueryHeads, kHeadDim})};
  plan.run(tensors, {.causal = true});

  // Whenever it suits: this is the only call that waits for the GPU.
  if (plan.take_status() != pagewarp::kStatusOk) throw std::runtime_error("bad index data");
  memory.download(tensors.out, out);
  return out;
}

/// The relative L2 distance of one output row from the definition of attention, in float64.
double row_error(const Batch& batch, const std::vector<BFloat16>& out, int request, int token,
                 int head) {
  const int row = ((token * kQueryHeads) + head) * kHeadDim;
  const int seen_keys = batch.kv_lens[request] - (batch.query_indptr[request + 1] - 1 - token);
  std::vector<double> sum(kHeadDim);
  double total_weight = 0;
  for (int key = 0; key < seen_keys; ++key) {
    const int page = batch.block_table[(request * kTableWidth) + (key / kPageSize)];
    const int slot = (page * kPageSize) + (key % kPageSize);
    const int kv_row = ((slot * kKvHeads) + (head / (kQueryHeads / kKvHeads))) * kHeadDim;
    double score = 0;
    for (int d = 0; d < kHeadDim; ++d)
      score += widen(batch.q[row + d]) * widen(batch.k[kv_row + d]);
    const double weight = std::exp(score / std::sqrt(kHeadDim));
    total_weight += weight;
    for (int d = 0; d < kHeadDim; ++d) sum[d] += weight * widen(batch.v[kv_row + d]);
  }
  double distance = 0;
  double norm = 0;
  for (int d = 0; d < kHeadDim; ++d) {
    distance = std::hypot(distance, widen(out[row + d]) - (sum[d] / total_weight));
    norm = std::hypot(norm, sum[d] / total_weight);
  }
  return distance / norm;
}

double worst_error(const Batch& batch, const std::vector<BFloat16>& out) {
  double worst = 0;
  for (int b = 0; b < kRequests; ++b) {
    for (int token = batch.query_indptr[b]; token < batch.query_indptr[b + 1]; ++token) {
      for (int head = 0; head < kQueryHeads; ++head) {
        const double error = row_error(batch, out, b, token, head);
        if (std::isnan(error) || error > worst) worst = error;
      }
    }
  }
  return worst;
}

}  // namespace

int main() try {
  Memory memory;
  const Batch batch = make_batch();
  const double error = worst_error(batch, attend(batch, memory));
  std::cout << "Attention on the " << (memory.on_gpu() ? "GPU" : "CPU")
            << ": the worst row has a relative error of " << error << '\n';
  return error < 0.005 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// What a kernel built for the simulator calls in libpagewarp_sim.so. Every kernel includes this
// file, so it includes no standard header.
#pragma once

#include "device/types.h"

#pragma GCC visibility push(default)
namespace pagewarp::sim {

/// A line of kernel source.
struct Site {
  const char* file = "";
  int line = 0;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

/// What PW_KERNEL exports, under the name pagewarp_kernel_NAME.
struct KernelEntry {
  void (*body)(const void* args);
  int args_bytes;
  int max_threads;
  int blocks_per_sm;
  int feature_arch;
};

// thread.cuh

enum class Shuffle { kIndex, kXor, kUp };

struct Reductions {
  int sum;
  int min;
  int max;
};

int thread_index();
int block_index();
int block_count();
void sync_warp(Site site);
u32 ballot(bool value, Site site);
Reductions reduce_lanes(int value, Site site);
u64 shuffle(Shuffle mode, u64 value, int operand, Site site);
void sync_block(Site site);
void sync_named(int id, int threads, Site site);
bool all_at_barrier(int id, int threads, bool value, Site site);
void arrive_named(int id, int threads, Site site);
void wait_for_previous_kernel();
void let_next_kernel_start();
void shrink_registers(int registers, Site site);
void grow_registers(int registers, Site site);

// memory.cuh

enum class Access { kLoad, kStore, kAtomic, kPrefetch };

u32 shared_base();
const void* load_shared(u32 address, int bytes, int alignment, Site site);
void store_shared(u32 address, const void* value, int bytes, int alignment, Site site);
void check_global(Access access, const void* address, int bytes, int alignment, Site site);
/// Gives other threads a turn.
void yield();

// math.cuh

float value_of(Element type, u16 bits);
/// To nearest even. FP8 saturates.
u32 round_pair(Element type, float low, float high);
u32 fma_pairs(Element type, u32 a, u32 b, u32 c);

// cp_async.cuh

void copy_async(u32 target, const void* source, int bytes, bool valid, Site site);
void commit_copies();
void wait_copies(int pending_groups);

// mbarrier.cuh

void mbarrier_init(u32 barrier, int arrivals, Site site);
void fence_mbarrier_init(Site site);
void mbarrier_arrive(u32 barrier, int expected_bytes, Site site);
void mbarrier_arrive_after_copies(u32 barrier, Site site);
void mbarrier_wait(u32 barrier, u32 parity, Site site);
void fence_async_proxy(Site site);

// tma.cuh

void prefetch_tensor_map(const TensorMap& map, Site site);
void tma_load(u32 target, const TensorMap& map, const int* coordinates, int rank, u32 barrier,
              Site site);
void tma_copy(u32 target, const void* source, int bytes, u32 barrier, Site site);

// cluster_send.cuh

void send_to(int rank, u32 target, const void* value, int bytes, u32 barrier, Site site);

// cluster.cuh

void sync_cluster(Site site);
void mbarrier_arrive_in(int rank, u32 barrier, Site site);
void tma_load_multicast(u32 target, const TensorMap& map, const int* coordinates, int rank,
                        u32 barrier, u32 mask, Site site);

// mma.cuh

void load_matrices(u32* out, u32 row, bool transposed, Site site);
void store_matrices(u32 row, const u32* in, bool transposed, Site site);
/// B is one argument so that all are passed in registers, which saves a stall in every call.
void mma(Element type, float* d, const u32* a, Vector<u32, 2> b, Site site);
void mma_int8(int* d, const u32* a, Vector<u32, 2> b, Site site);
void mma_sparse(Element type, int selector, float* d, const u32* a, const u32* b, u32 positions,
                Site site);

// wgmma.cuh, wgmma_int8.cuh and wgmma_sparse.cuh

/// Integers lie as an FP8 type does.
enum class Product { kDense, kIntegers, kSparse };

/// The operands of a wgmma that all 128 threads must agree on.
struct WgmmaForm {
  Element type;
  int n;
  bool a_in_registers;
  bool transpose_b;
  bool accumulate;
  u64 a_descriptor;
  u64 b_descriptor;
  Product product = Product::kDense;
  int selector = 0;

  friend bool operator==(const WgmmaForm&, const WgmmaForm&) = default;
};

void wgmma_fence(Site site);
void wgmma(const WgmmaForm& form, void* d, const u32* a, const u32* positions, Site site);
void wgmma_commit(Site site);
void wgmma_wait(int pending_groups, Site site);

}  // namespace pagewarp::sim
#pragma GCC visibility pop

/// The last parameter of a modelled instruction: its caller's line, for reports.
#define PW_SITE ::pagewarp::sim::Site site = ::pagewarp::sim::Site::here()

// The sparse packers through the FFI. python/pagewarp/_sparse.py passes the same arguments.
#include <cstdint>

#include "export.h"
#include "packed.h"

namespace pagewarp::bindings {
namespace {

Fp8Checkpoint read_fp8_checkpoint(Arguments& in) {
  return {.weights = in.tensor("weights"),
          .scales = in.tensor("scales"),
          .bitmask = in.optional_tensor("bitmask")};
}

/// Returns the size of `out`, and fills it if it is given.
template <auto kRead>
std::int64_t pack_sparse(Arguments& in) {
  const auto checkpoint = kRead(in);
  const TensorView out = in.optional_tensor("out");
  if (!out.given()) return sparse_packed_info(checkpoint).bytes;
  pack_sparse_weights(checkpoint, out);
  return out.shape[0];
}

}  // namespace

PW_EXPORT(pack_sparse_fp8, "pack_sparse_fp8", pack_sparse<read_fp8_checkpoint>)
PW_EXPORT(pack_sparse_int4, "pack_sparse_int4", pack_sparse<read_checkpoint>)

}  // namespace pagewarp::bindings

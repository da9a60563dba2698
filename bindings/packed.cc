// pagewarp/packed.h through the FFI. python/pagewarp/_packed.py passes the same arguments.
#include "packed.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "choice.h"
#include "core/element.h"
#include "export.h"
#include "gemm/sources.h"
#include "kernels.h"
#include "packed/gather.h"
#include "packed/header.h"
#include "packed/packed_gemm.h"
#include "packed/product.h"

namespace pagewarp::bindings {
namespace {

constexpr std::array kKinds{"int4", "int8", "sparse_fp8", "sparse_int4"};

class InfoObject : public ffi::Object {
 public:
  PackedInfo info;

  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("pagewarp.PackedInfo", InfoObject, ffi::Object);
};

const PackedInfo& read_info(Arguments& in, const char* name) {
  return in.object<InfoObject>(name, "a PackedWeights").info;
}

CheckpointFormat read_format(Arguments& in) {
  return read_choice<CheckpointFormat>(in, "format",
                                       {"gptq", "gptq_v2", "awq", "compressed-tensors"});
}

/// Configurations write a whole row as -1.
int read_group_size(Arguments& in) {
  const int size = in.optional_integer("group_size").value_or(0);
  return size == -1 ? 0 : size;
}

std::int64_t packed_size(Arguments& in) { return packed_info(read_checkpoint(in)).bytes; }

void pack(Arguments& in) {
  const Checkpoint checkpoint = read_checkpoint(in);
  pack_weights(checkpoint, in.tensor("out"));
}

/// From the size of the data, and its first bytes on the CPU.
ffi::Array<ffi::Any> open_header(Arguments& in) {
  const std::int64_t bytes = in.wide_integer("bytes");
  const TensorView header = in.tensor("data");
  const Axis length{"bytes", std::clamp<std::int64_t>(bytes, 0, kPackedHeaderBytes)};
  in.check().tensor("data", header, Device::cpu(), DType::kUInt8, {length});
  in.check().contiguous("data", header);
  const auto object = ffi::make_object<InfoObject>();
  const PackedInfo& info = object->info =
      read_packed_header(header.data, std::max<std::int64_t>(bytes, 0));
  return {ffi::ObjectRef(object),
          ffi::String(kKinds.at(static_cast<int>(info.kind) - 1)),
          ffi::String(dtype_name(info.dtype)),
          info.experts,
          info.channels,
          info.depth};
}

void unpack(Arguments& in) {
  const PackedWeights weights = read_packed(in, "data");
  unpack_weights(weights, in.tensor("out"));
}

std::int64_t workspace_bytes(Arguments& in) {
  const PackedInfo& info = read_info(in, "weights");
  const int tokens = in.integer("tokens");
  return static_cast<std::int64_t>(packed_gemm_workspace_bytes(info, tokens));
}

/// If the caller can allocate and the call would use a workspace, it only returns the bytes to come
/// back with. Otherwise it runs the product and returns 0.
std::int64_t multiply(Arguments& in) {
  const bool can_allocate = in.flag("can_allocate");
  const PackedWeights weights = read_packed(in, "weights");
  const PackedGemmTensors tensors{.a = in.tensor("a"),
                                  .a_scales = in.optional_tensor("a_scales"),
                                  .bias = in.optional_tensor("bias"),
                                  .out = in.tensor("out"),
                                  .workspace = in.optional_tensor("workspace")};
  const std::size_t wanted = can_allocate ? packed::wanted_workspace_bytes(weights, tensors) : 0;
  if (wanted == 0) packed_gemm(weights, tensors, current_stream(tensors.a.device));
  return static_cast<std::int64_t>(wanted);
}

PackedKind read_kind(Arguments& in) {
  const std::string name = in.text("kind");
  const auto* found = std::ranges::find(kKinds, name);
  if (found == kKinds.end())
    in.check().fail("kind is '" + name + "'; it must be a kind of packed weights");
  return static_cast<PackedKind>(found - kKinds.begin() + 1);
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const PackedInfo info{.kind = read_kind(in),
                        .dtype = in.dtype("dtype"),
                        .channels = in.integer("channels"),
                        .depth = in.integer("depth"),
                        .group = in.integer("group"),
                        .zero_points = in.flag("zero_points")};
  const bool act_order = in.flag("act_order");
  const TensorView out{.dtype = in.dtype("out_dtype")};
  in.check().dtype("out", out, {DType::kFloat16, DType::kBFloat16});
  packed::check_description(in.check(), info);
  std::vector<KernelSource> sources = gemm::kernel_sources(
      packed::form_of(info, element_of(out.dtype)), info.channels, info.depth, 1, limits);
  if (act_order) sources.push_back(kernel_source(packed::GatherKernel{}, limits));
  return describe_kernels(sources);
}

}  // namespace

Checkpoint read_checkpoint(Arguments& in) {
  return {.format = read_format(in),
          .bits = in.integer("bits"),
          .group_size = read_group_size(in),
          .weights = in.tensor("weights"),
          .scales = in.tensor("scales"),
          .zeros = in.optional_tensor("zeros"),
          .group_index = in.optional_tensor("group_index"),
          .dtype = in.optional_dtype("dtype")};
}

PackedWeights read_packed(Arguments& in, const char* name) {
  return {.info = read_info(in, name), .data = in.tensor(name)};
}

PW_EXPORT(packed_size, "pack_weights", packed_size)
PW_EXPORT(pack_weights, "pack_weights", pack)
PW_EXPORT(open_packed, "PackedWeights", open_header)
PW_EXPORT(unpack_weights, "unpack_weights", unpack)
PW_EXPORT(packed_gemm_workspace_bytes, "packed_gemm", workspace_bytes)
PW_EXPORT(packed_gemm, "packed_gemm", multiply)
PW_EXPORT(packed_gemm_kernels, "packed_gemm.kernels", kernels)

}  // namespace pagewarp::bindings

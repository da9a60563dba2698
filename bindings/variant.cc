#include "variant.h"

#include <tvm/ffi/memory.h>
#include <tvm/ffi/object.h>

#include "attention/check_variant.h"
#include "export.h"

namespace pagewarp::bindings {
namespace {

class VariantObject : public ffi::Object {
 public:
  AttentionVariant variant;

  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("pagewarp.Variant", VariantObject, ffi::Object);
};

/// The source, the softmax flag, and three arguments for each parameter.
ffi::ObjectRef make_variant(Arguments& in) {
  const auto object = ffi::make_object<VariantObject>();
  AttentionVariant& variant = object->variant;
  variant.source = in.text("source");
  variant.softmax = in.flag("softmax");
  while (!in.at_end()) {
    variant.parameters.push_back({.name = in.text("a parameter's name"),
                                  .dtype = in.dtype("a parameter's dtype"),
                                  .is_tensor = in.flag("is_tensor")});
  }
  attn::check_variant(in.check(), variant);
  return ffi::ObjectRef(object);
}

}  // namespace

const AttentionVariant* read_variant(Arguments& in) {
  if (in.skip_none()) return nullptr;
  return &in.object<VariantObject>("variant", "a Variant").variant;
}

PW_EXPORT(attention_variant, "attention.variant", make_variant)

}  // namespace pagewarp::bindings

#include "options.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "choice.h"
#include "variant.h"

namespace pagewarp::bindings {
namespace {

using Options = AttentionOptions;

/// The option, which the first of its fields to arrive turns on.
template <class Option>
Option& turned_on(std::optional<Option>& option) {
  return option ? *option : option.emplace();
}

void read(Arguments& in, const char* name, TensorView& field) { field = in.optional_tensor(name); }
void read(Arguments& in, const char* name, bool& field) { field = in.flag(name); }
void read(Arguments& in, const char* name, int& field) { field = in.integer(name); }
void read(Arguments& in, const char* name, double& field) { field = in.real(name); }
void read(Arguments& in, const char* name, Scale& field) { field = in.scale(name); }

void read(Arguments& in, const char* name, std::optional<int>& field) {
  field = in.optional_integer(name);
}

void read(Arguments& in, const char* name, std::optional<float>& field) {
  field = in.optional_real(name);
}

template <auto Member>
void field(Arguments& in, const char* name, Options& options) {
  read(in, name, options.*Member);
}

template <auto Member>
void position(Arguments& in, const char* name, Options& options) {
  read(in, name, options.positions.*Member);
}

template <auto Option, auto Member>
void part(Arguments& in, const char* name, Options& options) {
  read(in, name, turned_on(options.*Option).*Member);
}

void alibi(Arguments& in, const char* name, Options& options) {
  if (in.next_is_tensor()) {
    options.alibi_slopes = in.tensor(name);
  } else if (!in.skip_none()) {
    options.alibi = in.flag(name, "a bool, or a tensor of slopes");
  }
}

template <auto Mask, auto Member>
void mask_tensor(Arguments& in, const char* name, Options& options) {
  turned_on(options.*Mask).*Member = in.tensor(name);
}

void tree_mask(Arguments& in, const char* name, Options& options) {
  options.tree_mask = in.tensor(name);
}

void variant(Arguments& in, const char* /*name*/, Options& options) {
  options.variant = read_variant(in);
}

struct Reader {
  std::string_view name;
  void (*read)(Arguments& in, const char* name, Options& options);
};

// NOLINTNEXTLINE(modernize-avoid-c-arrays): its size is deduced.
constexpr Reader kReaders[] = {
    {"window_left", field<&Options::window_left>},
    {"soft_cap", field<&Options::soft_cap>},
    {"k_scale", field<&Options::k_scale>},
    {"v_scale", field<&Options::v_scale>},
    {"lse_base2", field<&Options::lse_base2>},
    {"q_scale", field<&Options::q_scale>},
    {"out_scale", field<&Options::out_scale>},
    {"sinks", field<&Options::sinks>},
    {"alibi", alibi},
    {"rope.theta", part<&Options::rope, &Rope::theta>},
    {"rope.scale", part<&Options::rope, &Rope::scale>},
    {"positions.first_query", position<&Positions::first_query>},
    {"positions.first_key", position<&Positions::first_key>},
    {"positions.queries", position<&Positions::queries>},
    {"custom_mask.data", mask_tensor<&Options::custom_mask, &CustomMask::data>},
    {"custom_mask.indptr", part<&Options::custom_mask, &CustomMask::indptr>},
    {"tree_mask.rows", tree_mask},
    {"item_mask.prefix_lens", mask_tensor<&Options::item_mask, &ItemMask::prefix_lens>},
    {"item_mask.item_positions", mask_tensor<&Options::item_mask, &ItemMask::item_positions>},
    {"block_mask.blocks", mask_tensor<&Options::block_mask, &BlockMask::blocks>},
    {"block_mask.block_queries", part<&Options::block_mask, &BlockMask::block_queries>},
    {"block_mask.block_keys", part<&Options::block_mask, &BlockMask::block_keys>},
    {"variant", variant},
};

VariantArgument read_variant_argument(Arguments& in, const std::string& name) {
  if (in.next_is_tensor()) return in.tensor(name.c_str());
  if (in.next_is_integer()) return in.wide_integer(name.c_str());
  return in.real(name.c_str(), "a number or a tensor");
}

/// Removes the first name from the list, and returns it.
std::string_view take_name(std::string_view& names) {
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(name.size() + 1, names.size()));
  return name;
}

}  // namespace

RunOptions::RunOptions(Arguments& in)
    : options_{.causal = in.flag("causal"),
               .scale = in.optional_real("scale"),
               .layout = read_layout(in)} {
  if (in.at_end()) return;
  const ffi::String list = in.text("the names of the options");
  for (std::string_view names(list.data(), list.size()); !names.empty();) {
    const std::string_view name = take_name(names);
    if (const Reader* reader = std::ranges::find(kReaders, name, &Reader::name);
        reader != std::end(kReaders)) {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it views a whole literal.
      reader->read(in, reader->name.data(), options_);
    } else if (name.starts_with("variant_args.")) {
      variant_arguments_.push_back(read_variant_argument(in, std::string(name)));
    } else {
      in.check().fail_type(std::string(name) + " is not an option");
    }
  }
  options_.variant_arguments = variant_arguments_;
}

}  // namespace pagewarp::bindings

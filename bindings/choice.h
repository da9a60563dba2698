// Reads enumerators that Python passes by name.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>

#include "arguments.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/layers.h"
#include "pagewarp/top_k.h"

namespace pagewarp::bindings {

/// `names` are in the order of the enumerators.
template <class Enum>
Enum read_choice(Arguments& in, const char* name, std::initializer_list<std::string_view> names) {
  const ffi::String text = in.text(name);
  const auto* found = std::ranges::find(names, std::string_view(text.data(), text.size()));
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string listed;
  for (const std::string_view& choice : names) {
    if (!listed.empty()) listed += &choice + 1 == names.end() ? " or " : ", ";
    listed.append("'").append(choice).append("'");
  }
  in.check().fail(std::string(name) + " is '" + std::string(text) + "'; it must be " + listed);
}

inline KvLayout read_layout(Arguments& in) {
  return read_choice<KvLayout>(in, "layout", {"NHD", "HND"});
}

inline TieBreak read_ties(Arguments& in) {
  return read_choice<TieBreak>(in, "ties", {"lower", "higher"});
}

inline Activation read_activation(Arguments& in) {
  return read_choice<Activation>(in, "activation", {"silu", "gelu", "gelu_tanh"});
}

}  // namespace pagewarp::bindings

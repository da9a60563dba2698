// A 128-bit hash for cache keys and checksums. It guards against accidents, not against forgery.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace pagewarp {

/// FNV-1a over a list of fields.
class Digest {
 public:
  static constexpr std::size_t kHexDigits = 32;

  /// Each field is preceded by its length, so ("ab", "c") and ("a", "bc") differ.
  Digest& add(std::string_view field) {
    mix(std::to_string(field.size()) + ":");
    mix(field);
    return *this;
  }

  [[nodiscard]] std::string hex() const {
    std::string digits;
    for (int shift = 124; shift >= 0; shift -= 4) {
      digits +=
          "0123456789abcdef"[static_cast<unsigned>(state_ >> static_cast<unsigned>(shift)) & 15U];
    }
    return digits;
  }

 private:
  using Word = __uint128_t;

  void mix(std::string_view bytes) {
    constexpr Word kPrime = (Word{1} << 88U) | 0x13bU;
    for (const char byte : bytes) state_ = (state_ ^ static_cast<unsigned char>(byte)) * kPrime;
  }

  Word state_ = (Word{0x6c62272e07bb0142} << 64U) | 0x62b821756295c58dU;
};

}  // namespace pagewarp

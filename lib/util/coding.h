// Encoding and decoding the integers and strings of the stored formats.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace qs::internal {

inline void PutVarint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

inline std::string Varints(std::initializer_list<uint64_t> values) {
  std::string out;
  for (const uint64_t value : values) PutVarint(out, value);
  return out;
}

// Big-endian, so that keys sort in numeric order.
template <typename Unsigned>
void PutFixed(std::string& out, Unsigned value) {
  for (int shift = 8 * sizeof(value) - 8; shift >= 0; shift -= 8) {
    out.push_back(static_cast<char>(value >> shift));
  }
}

inline void PutBytes(std::string& out, std::string_view bytes) {
  PutVarint(out, bytes.size());
  out.append(bytes);
}

// Reads untrusted bytes. After the first fault every read gives zero or nothing, so a decoder can
// check ok() once at the end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view input) : input_(input) {}

  uint64_t Varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !input_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(input_.front());
      input_.remove_prefix(1);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    Fail();
    return 0;
  }

  template <typename Unsigned>
  Unsigned Fixed() {
    uint64_t value = 0;
    for (const char byte : Take(sizeof(Unsigned))) value = value << 8 | static_cast<uint8_t>(byte);
    return static_cast<Unsigned>(value);
  }

  std::string_view Bytes() { return Take(Varint()); }
  std::string_view Rest() { return Take(input_.size()); }

  bool ok() const { return ok_; }
  bool empty() const { return input_.empty(); }
  // Everything was read, without a fault.
  bool finished() const { return ok_ && input_.empty(); }

 private:
  std::string_view Take(uint64_t size) {
    if (size > input_.size()) {
      Fail();
      return {};
    }
    const std::string_view taken = input_.substr(0, size);
    input_.remove_prefix(size);
    return taken;
  }

  void Fail() {
    ok_ = false;
    input_ = {};
  }

  std::string_view input_;
  bool ok_ = true;
};

}  // namespace qs::internal

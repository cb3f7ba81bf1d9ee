// Writes replies in RESP2 or RESP3.
#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "util/text.h"

namespace qs::program {

enum class RespVersion : uint8_t { k2 = 2, k3 = 3 };

// One reply, at the end of a buffer.
class Reply {
 public:
  Reply(std::string& out, RespVersion version) : out_(out), start_(out.size()), version_(version) {}

  void Simple(std::string_view text) { out_.append("+").append(text).append("\r\n"); }
  // `line` starts with a code in capitals.
  void Error(std::string_view line) { out_.append("-").append(OneLine(line)).append("\r\n"); }
  void Integer(int64_t number) { Head(':', number); }
  void Null() { out_ += version_ == RespVersion::k3 ? "_\r\n" : "$-1\r\n"; }
  void Bulk(std::string_view bytes) {
    Head('$', static_cast<int64_t>(bytes.size()));
    out_.append(bytes).append("\r\n");
  }
  // For people to read.
  void Text(std::string_view text) {
    if (version_ == RespVersion::k2) return Bulk(text);
    Head('=', static_cast<int64_t>(text.size()) + 4);
    out_.append("txt:").append(text).append("\r\n");
  }
  // The elements, or the keys and values in turn, must follow.
  void Array(size_t size) { Head('*', static_cast<int64_t>(size)); }
  void Map(size_t size) {
    version_ == RespVersion::k3 ? Head('%', static_cast<int64_t>(size)) : Array(2 * size);
  }

  // A reply of its own, as the next element of this one.
  Reply Element() const { return {out_, version_}; }
  size_t size() const { return out_.size() - start_; }
  void Erase() { out_.resize(start_); }

 private:
  void Head(char type, int64_t number) {
    std::array<char, 24> head;
    head[0] = type;
    char* end = std::to_chars(&head[1], &head[22], number).ptr;
    *end++ = '\r';
    *end++ = '\n';
    out_.append(head.data(), static_cast<size_t>(end - head.data()));
  }

  std::string& out_;
  const size_t start_;
  const RespVersion version_;
};

}  // namespace qs::program

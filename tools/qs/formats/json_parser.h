// What the readers of JSON Lines and of JSON documents add to nlohmann's parser.
#pragma once

#include <cstddef>
#include <iterator>
#include <string_view>

#include "nlohmann/json.hpp"

namespace qs::program {

using Json = nlohmann::json;

// An iterator that shows how far the parser has read, which the parser itself does not tell.
struct TellingIterator {
  // NOLINTBEGIN(readability-identifier-naming): the standard's names.
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;
  // NOLINTEND(readability-identifier-naming)

  const char& operator*() const { return *at; }
  TellingIterator& operator++() {
    *told = ++at;
    return *this;
  }
  bool operator==(const TellingIterator& other) const { return at == other.at; }

  const char* at;
  const char** told;
};

// Gives `handler` the events of `text`, and keeps `read` just after the last byte that was read.
inline bool ParseJsonEvents(std::string_view text, const char*& read, Json::json_sax_t& handler) {
  read = text.data();
  return Json::sax_parse(TellingIterator{text.data(), &read},
                         TellingIterator{text.data() + text.size(), &read}, &handler);
}

// The parser's message without the place at its start, or the token of any length at its end.
inline std::string_view JsonErrorCause(const Json::exception& error) {
  std::string_view cause = error.what();
  cause = cause.substr(0, cause.find("; last read"));
  if (const size_t dash = cause.find(" - "); dash != std::string_view::npos) {
    cause.remove_prefix(dash + 3);
  }
  return cause.substr(0, 200);
}

}  // namespace qs::program

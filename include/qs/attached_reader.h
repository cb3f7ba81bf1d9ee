// <qs/attach.h> for C++17 and later. It needs only qs::attach, and the contract is stated there.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "qs/attach.h"

namespace qs {

class AttachError : public std::runtime_error {
 public:
  explicit AttachError(int code) : std::runtime_error(qs_last_error()), code_(code) {}

  // One of the negative codes of <qs/attach.h>.
  int code() const { return code_; }

 private:
  int code_;
};

// Every call throws AttachError for an error. Thread-safe, and usable after fork.
class AttachedReader {
 public:
  struct Match {
    size_t position = 0;
    uint64_t index = 0;
  };
  struct Values {
    std::vector<std::optional<std::string>> values;  // One for each key.
    uint64_t index = 0;
  };
  enum class Tried : uint8_t { kFound, kAbsent, kWouldBlock };

  explicit AttachedReader(const std::string& address, const std::string& database = "default") {
    qs_reader* reader = nullptr;
    Check(qs_attach(address.c_str(), database.c_str(), &reader));
    reader_.reset(reader);
  }

  void SetTimeout(std::chrono::milliseconds timeout) {
    Check(qs_set_option(handle(), "timeout_ms", timeout.count()));
  }
  void SetMaxAge(std::chrono::milliseconds max_age) {
    Check(qs_set_option(handle(), "max_age_ms", max_age.count()));
  }

  std::optional<std::string> Get(std::string_view key) const {
    std::string value;
    if (!GetInto(key, value)) return std::nullopt;
    return value;
  }

  // Returns the index of the value, or nothing if the key is absent. It reuses the memory of
  // `value`, into which no key may point.
  std::optional<uint64_t> GetInto(std::string_view key, std::string& value) const {
    uint64_t index = 0;
    const int code = Fill(value, [&](char* buffer, size_t capacity, size_t* size) {
      return qs_get(handle(), key.data(), key.size(), buffer, capacity, size, &index);
    });
    return Check(code) == QS_FOUND ? std::optional(index) : std::nullopt;
  }

  // Never waits.
  Tried TryGetInto(std::string_view key, std::string& value) const {
    const int code = Fill(value, [&](char* buffer, size_t capacity, size_t* size) {
      return qs_try_get(handle(), key.data(), key.size(), buffer, capacity, size, nullptr);
    });
    if (code == QS_WOULD_BLOCK) return Tried::kWouldBlock;
    return Check(code) == QS_FOUND ? Tried::kFound : Tried::kAbsent;
  }

  std::optional<Match> GetFirst(const std::vector<std::string_view>& keys,
                                std::string& value) const {
    const std::vector<qs_key> wanted = ToKeys(keys);
    Match match;
    const int code = Fill(value, [&](char* buffer, size_t capacity, size_t* size) {
      return qs_get_first(handle(), wanted.data(), wanted.size(), &match.position, buffer, capacity,
                          size, &match.index);
    });
    return Check(code) == QS_FOUND ? std::optional(match) : std::nullopt;
  }

  Values MultiGet(const std::vector<std::string_view>& keys) const {
    const std::vector<qs_key> wanted = ToKeys(keys);
    std::vector<qs_value> found(keys.size());
    std::string bytes(keys.size() * kUsualBytes, '\0');
    Values answer;
    Check(Fill(bytes, [&](char* buffer, size_t capacity, size_t* size) {
      return qs_get_many(handle(), wanted.data(), wanted.size(), found.data(), buffer, capacity,
                         size, &answer.index);
    }));
    answer.values.resize(found.size());
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i].data == nullptr) continue;
      answer.values[i].emplace(static_cast<const char*>(found[i].data), found[i].size);
    }
    return answer;
  }

  qs_position position() const {
    qs_position position{};
    Check(qs_get_position(handle(), &position));
    return position;
  }

  void WaitFor(uint64_t index, std::chrono::milliseconds timeout) const {
    Check(qs_wait_for(handle(), index, std::max<int64_t>(timeout.count(), 0)));
  }

  qs_reader* handle() const { return reader_.get(); }

 private:
  static constexpr size_t kUsualBytes = 1024;

  static int Check(int code) {
    if (code < 0) throw AttachError(code);
    return code;
  }

  static std::vector<qs_key> ToKeys(const std::vector<std::string_view>& keys) {
    std::vector<qs_key> converted;
    converted.reserve(keys.size());
    for (const std::string_view key : keys) converted.push_back({key.data(), key.size()});
    return converted;
  }

  // Calls `read` with a buffer until that is large enough, and leaves its bytes in `value`.
  template <typename Read>
  static int Fill(std::string& value, const Read& read) {
    size_t size = 0;
    int code = QS_TOO_SMALL;
    if (value.size() < kUsualBytes) {
      // Growing a string zeroes it, which would cost more than the read of an absent key.
      char usual[kUsualBytes];  // NOLINT(modernize-avoid-c-arrays)
      code = read(usual, sizeof(usual), &size);
      if (code == QS_FOUND) value.assign(usual, size);
    }
    while (code == QS_TOO_SMALL) {
      value.resize(std::max(size, value.size()));
      code = read(value.data(), value.size(), &size);
      if (code == QS_FOUND) value.resize(size);
    }
    return code;
  }

  struct Detach {
    void operator()(qs_reader* reader) const { qs_detach(reader); }
  };
  std::unique_ptr<qs_reader, Detach> reader_;
};

}  // namespace qs

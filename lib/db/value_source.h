// What a node's reads and commits ask of the proxy's machinery, without depending on it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "lib/storage/database.h"
#include "lib/util/trace.h"

namespace qs::internal {

struct ValueRef {
  std::string key;
  ValueId id;
};

struct FetchResult {
  absl::Status status = {};
  std::shared_ptr<const std::string> bytes = {};  // Checked against the ValueId.
  bool held = false;                              // It turned out to be here already.
};

// Why values are being fetched.
struct FetchContext {
  enum class For : uint8_t { kReader, kAnotherProxy, kPrefetch };

  bool store = true;
  For purpose = For::kReader;
  std::string traceparent = {};  // Well-formed, or empty.

  static FetchContext Of(const ReadOptions& options) {
    return {options.fill_cache, For::kReader, std::string(ValidTraceparent(options.traceparent))};
  }
};

// Thread-safe.
class ValueSource {
 public:
  // Gets the position in the list of wanted values. Must not block.
  using FetchCallback = std::function<void(size_t, const FetchResult&)>;

  virtual ~ValueSource() = default;

  // Calls `arrived` once for each value, from any thread, perhaps before it returns.
  virtual void Fetch(const Database& database, std::vector<ValueRef> wanted,
                     const FetchContext& fetch_context, FetchCallback arrived) = 0;

  // Starts loading the CPU cache line that NoteRead will need if the key exists.
  virtual void Prefetch(uint64_t hash) const = 0;
  // Records a read of the key, for LRU eviction.
  virtual void NoteRead(uint64_t hash) = 0;

  // The prefixes whose values the proxy always holds.
  virtual const std::vector<std::string>& pinned_prefixes() const = 0;

  // The newest index that a replica has reported. The sliding window never moves past it, since
  // later values could not be fetched again.
  virtual Index newest_fetchable_index() const = 0;

  // Whether a value of `bytes` may be stored while values take `used_bytes`.
  virtual bool Admit(std::string_view key, uint64_t bytes, uint64_t used_bytes) = 0;
};

}  // namespace qs::internal

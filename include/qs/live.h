// An object that is parsed from the keys under a prefix, and kept current.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/reader.h"
#include "qs/types.h"

namespace qs {

// The value of every key under a prefix, at one index. The keys include the prefix.
using LiveContents = std::map<std::string, std::string, std::less<>>;

struct LiveOptions {
  std::string prefix = {};
  // Live::status is Unavailable while the node's view of the root may be older than this.
  absl::Duration max_age = absl::InfiniteDuration();
  // Called each time that the parser fails, on its thread, with the index of the contents that it
  // was given. It must not throw.
  std::function<void(Index, const absl::Status&)> on_error = {};
};

// The part of Live that does not depend on its type.
namespace internal {

class LiveKeeper;
class LiveVersion;

// A counted reference to one parsed object.
class LiveRef {
 public:
  LiveRef() = default;
  LiveRef(const LiveRef& other);
  LiveRef(LiveRef&& other) noexcept : held_(std::exchange(other.held_, {})) {}
  LiveRef& operator=(LiveRef other) noexcept {
    std::swap(held_, other.held_);
    return *this;
  }
  ~LiveRef() {
    if (held_.version != nullptr) Release();
  }

  const void* object() const { return held_.object; }
  Index index() const;

 private:
  friend class LiveCore;
  struct Held {
    LiveVersion* version = nullptr;
    const void* object = nullptr;
    uint32_t stripe = 0;  // Which of the version's counts this reference is in.
  };

  void Release();

  Held held_;
};

class LiveCore {
 public:
  using Parser = std::function<absl::StatusOr<std::shared_ptr<const void>>(const LiveContents&)>;

  LiveCore() = default;
  LiveCore(const LiveCore&) = delete;
  LiveCore& operator=(const LiveCore&) = delete;
  ~LiveCore();

  absl::Status Start(Reader& reader, LiveOptions options, Parser parse);
  LiveRef Get() const;
  absl::Status status() const;
  absl::Status WaitFor(Index index, absl::Duration timeout) const;

 private:
  std::shared_ptr<LiveKeeper> keeper_;
};

}  // namespace internal

// Watches a prefix, parses its contents after each change, and hands the result to any thread. It
// keeps a copy of the contents, and has no thread of its own. Thread-safe.
//
// It may outlive its reader, and then keeps its last object. In a test, Cluster::Settle returns
// once every Live on the cluster's nodes is current.
template <typename T>
class Live {
 public:
  // It is given whole contents only: all that the root held under the prefix at one index. It runs
  // on one of the library's threads, one call at a time and in the order of the writes. While it
  // cannot keep up with them, several writes are parsed as one. If it fails or throws, the last
  // good object stays. It may block and may use the reader, but must not wait for this Live or
  // destroy it.
  using Parser = std::function<absl::StatusOr<T>(const LiveContents&)>;

  // Keeps one object alive and unchanged, also beyond the end of the Live. Like a shared_ptr, it
  // can be copied and passed to other threads. An object that has been replaced is destroyed as
  // soon as no Ref has it: on one of the library's threads, or once the Live has gone, by the last
  // Ref.
  class Ref {
   public:
    Ref() = default;

    explicit operator bool() const { return get() != nullptr; }
    const T* get() const { return static_cast<const T*>(ref_.object()); }
    const T& operator*() const { return *get(); }
    const T* operator->() const { return get(); }
    // Of the contents that the object was parsed from; 0 if there is no object.
    Index index() const { return ref_.index(); }

   private:
    friend class Live;
    explicit Ref(const internal::LiveCore& core) : ref_(core.Get()) {}

    internal::LiveRef ref_;
  };

  // Does not wait for the contents.
  static absl::StatusOr<std::unique_ptr<Live>> Open(Reader& reader, LiveOptions options,
                                                    Parser parse) {
    const auto parse_any =
        [parse = std::move(parse)](
            const LiveContents& contents) -> absl::StatusOr<std::shared_ptr<const void>> {
      absl::StatusOr<T> parsed = parse(contents);
      if (!parsed.ok()) return parsed.status();
      return std::shared_ptr<const void>(std::make_shared<const T>(*std::move(parsed)));
    };
    std::unique_ptr<Live> live(new Live);
    const absl::Status status = live->core_.Start(reader, std::move(options), parse_any);
    if (!status.ok()) return status;
    return live;
  }

  // Waits for a call of the parser that is in progress.
  ~Live() = default;

  // The last good object, or an empty Ref until there is one. It never waits, and threads that call
  // it at once do not slow each other. No Get returns an older object than an earlier one did.
  Ref Get() const { return Ref(core_); }

  // OK if Get has the newest contents that the watch has delivered. Otherwise it says why not:
  //   the parser's error  with the index in its message; Unknown if the parser threw
  //   Unavailable         the first contents have yet to arrive, or `max_age` is exceeded
  //   Cancelled           the reader is closed
  // Any other error of the watch is reported too, and is retried, except that a value which cannot
  // be decoded is DataLoss for good.
  absl::Status status() const { return core_.status(); }

  // Blocks until the parser has seen every write through `index`. Returns the parser's error if its
  // last call failed, DeadlineExceeded after `timeout`, and Cancelled if the reader is closed
  // first.
  absl::Status WaitFor(Index index, absl::Duration timeout) const {
    return core_.WaitFor(index, timeout);
  }

  // Blocks until the first contents have been parsed. After OK, Get always has an object.
  absl::Status WaitUntilReady(absl::Duration timeout) const { return WaitFor(0, timeout); }

 private:
  Live() = default;

  internal::LiveCore core_;
};

}  // namespace qs

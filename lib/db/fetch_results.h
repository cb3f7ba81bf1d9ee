// The results of a proxy's fetch, for a caller that keeps no thread waiting for them.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "lib/db/value_source.h"
#include "lib/util/runtime.h"

namespace qs::internal {

// Not thread-safe, but the fetch may end on any thread, and after this is destroyed.
class FetchResults {
 public:
  // `arrived` runs when the last result has. It must not block.
  explicit FetchResults(Task arrived) : arrived_(std::move(arrived)) {}

  // The callback to give to a fetch of `count` values. Call it at most once.
  ValueSource::FetchCallback Expect(size_t count) {
    state_ = std::make_shared<State>();
    state_->results.resize(count);
    state_->awaited = count;
    return [state = state_, arrived = arrived_](size_t position, const FetchResult& result) {
      state->results[position] = result;
      if (--state->awaited == 0) arrived();
    };
  }

  bool complete() const { return state_ == nullptr || state_->awaited == 0; }
  // Only once it is complete.
  std::vector<FetchResult> Take() {
    return state_ == nullptr ? std::vector<FetchResult>() : std::move(state_->results);
  }

 private:
  struct State {
    std::vector<FetchResult> results;
    std::atomic<size_t> awaited = 0;
  };

  const Task arrived_;
  std::shared_ptr<State> state_;
};

}  // namespace qs::internal

// How the layers that read values tell a limiter above them what they are about to allocate.
#pragma once

#include <cstddef>
#include <utility>

namespace qs::internal {

// While a meter exists, it is charged for what its thread reads, and may block that thread. It is
// thread-local because a value's size is first known in RocksDB's allocator, to which the reader
// cannot pass an argument.
class ReadMeter {
 public:
  ReadMeter(const ReadMeter&) = delete;
  ReadMeter& operator=(const ReadMeter&) = delete;

  // Null on most threads.
  static ReadMeter* Current() { return current_; }
  // For bytes that become part of the answer.
  static void ChargeAnswer(size_t bytes) {
    if (current_ != nullptr) current_->AddToAnswer(bytes);
  }

  // Whether a charge found that nobody wants the answer any more. The read should end at once.
  static bool CallerLeft() { return current_ != nullptr && current_->caller_left_; }

  // Runs `read` without a meter, where it must not wait.
  template <typename Read>
  static auto Unmetered(const Read& read) {
    ReadMeter* const meter = std::exchange(current_, nullptr);
    auto result = read();
    current_ = meter;
    return result;
  }

  virtual void AddToAnswer(size_t bytes) = 0;
  // For a block of a table. Only the largest counts, since each is freed before the next is read.
  virtual void NeedBlock(size_t bytes) = 0;
  // All that was charged has been freed.
  virtual void Release() = 0;

 protected:
  ReadMeter() : outer_(std::exchange(current_, this)) {}
  ~ReadMeter() { current_ = outer_; }

  bool caller_left_ = false;

 private:
  static constinit inline thread_local ReadMeter* current_ = nullptr;
  ReadMeter* const outer_;
};

}  // namespace qs::internal

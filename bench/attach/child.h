// A forked process that does what its parent asks.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <vector>

#include "bench/reads/race.h"
#include "lib/util/descriptor.h"

namespace qs::bench {

// One end of a socket that carries plain structs. A call throws if the other end has gone.
struct Line {
  template <typename Struct>
  void Send(const Struct& value) const {
    SendBytes(&value, sizeof(value));
  }
  template <typename Struct>
  Struct Receive() const {
    Struct value;
    ReceiveBytes(&value, sizeof(value));
    return value;
  }
  bool HasInput() const;

  void SendBytes(const void* from, size_t size) const;
  void ReceiveBytes(void* into, size_t size) const;

  internal::Descriptor socket = internal::Descriptor();
};

// It is killed when destroyed. Until then it holds the lock of each directory that was open at the
// fork, and it must use none of its parent's nodes.
class Child {
 public:
  explicit Child(const std::function<void(const Line&)>& work);
  Child(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  const Line& line() const { return line_; }
  // Stands for one of the runners that the child serves. A turn costs one more round trip.
  Runner runner(size_t number) const;

 private:
  Line line_;
  pid_t pid_ = 0;
};

// For a child. Each request is three 64-bit numbers: the runner, `first` and `count`. The reply is
// one byte.
[[noreturn]] void ServeRunners(const Line& line, const std::vector<Runner>& runners);

}  // namespace qs::bench

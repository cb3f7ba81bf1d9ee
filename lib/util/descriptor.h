// Owning a file descriptor, and reading small files.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/statusor.h"

namespace qs::internal {

class Descriptor {
 public:
  // `fd` may be the -1 of a call that failed.
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.Release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (is_open()) close(fd_);
  }

  bool is_open() const { return fd_ >= 0; }
  int get() const { return fd_; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_;
};

// The message for the current errno.
inline std::string LastError() { return std::generic_category().message(errno); }

// Reads to the end, so it works on pipes too. Unavailable means a transient error that says nothing
// about the file, such as a shortage of descriptors.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path, size_t max_mib);

}  // namespace qs::internal

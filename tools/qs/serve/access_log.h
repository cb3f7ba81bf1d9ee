// The log that qs working-set reads: one percent-encoded key a line.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"

namespace qs::program {

class AccessLog {
 public:
  AccessLog(std::string path, uint64_t limit_bytes)
      : path_(std::move(path)), limit_bytes_(limit_bytes) {}

  // Whether a log can be written at `path` once the directory `new_dir` has been created.
  static absl::Status Check(const std::string& path, const std::string& new_dir);

  // Never waits for the disk: if that falls far behind, keys are dropped. Thread-safe.
  void Add(std::string_view key);

  // Appends what was added. It opens the file anew each time, so the file can be moved or removed.
  absl::Status Flush();

 private:
  const std::string path_;
  const uint64_t limit_bytes_;
  std::mutex mu_;
  std::string pending_;
};

}  // namespace qs::program

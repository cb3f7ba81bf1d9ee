// Timing, sizing and checking, for all the benchmarks. A failure throws std::runtime_error.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace qs::bench {

void Require(bool condition, std::string_view otherwise);
void Check(const absl::Status& status);

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) Check(result.status());
  return *std::move(result);
}

template <typename A, typename B>
double Ratio(A numerator, B denominator) {
  return static_cast<double>(numerator) / static_cast<double>(denominator);
}

class Stopwatch {
 public:
  double nanoseconds() const {
    return std::chrono::duration<double, std::nano>(Clock::now() - start_).count();
  }
  double seconds() const { return nanoseconds() / 1e9; }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Spaces calls of Wait evenly, and makes up for late ones.
class Pace {
 public:
  explicit Pace(int per_second) : interval_(std::chrono::nanoseconds(1'000'000'000) / per_second) {}

  void Wait() { std::this_thread::sleep_until(next_ += interval_); }

 private:
  std::chrono::nanoseconds interval_;
  std::chrono::steady_clock::time_point next_ = std::chrono::steady_clock::now();
};

// In nanoseconds.
struct Latency {
  double mean = 0;
  double p50 = 0;
  double p99 = 0;
  double p999 = 0;
};

// Times calls one by one, so each sample includes one reading of the clock.
class Samples {
 public:
  template <typename Call>
  void Time(Call&& call) {
    const Stopwatch watch;
    call();
    const double elapsed = watch.nanoseconds();
    nanoseconds_.push_back(elapsed);
  }

  Latency Summarize();

 private:
  std::vector<double> nanoseconds_;
};

// Polls `done`. Returns false if it still does not hold after `seconds`.
bool Eventually(double seconds, const std::function<bool()>& done);

// The disk allocated to every file under `dir`, which may be changing.
uint64_t DirectoryBytes(const std::filesystem::path& dir);

// The figure called `name` in a file such as /proc/meminfo.
uint64_t KernelFigureBytes(const std::filesystem::path& file, std::string_view name);

// What the kernel has received on this process's TCP connections to the server at `address`.
uint64_t BytesReceivedFrom(std::string_view address);

// A new directory under $TMPDIR, removed with all that it holds.
class ScratchDir {
 public:
  ScratchDir();
  ScratchDir(const ScratchDir&) = delete;
  ScratchDir& operator=(const ScratchDir&) = delete;
  ~ScratchDir();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace qs::bench

#include "bench/support/measure.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>

namespace qs::bench {

namespace fs = std::filesystem;

void Require(bool condition, std::string_view otherwise) {
  if (!condition) throw std::runtime_error(std::string(otherwise));
}

void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

Latency Samples::Summarize() {
  Require(!nanoseconds_.empty(), "nothing was timed");
  std::sort(nanoseconds_.begin(), nanoseconds_.end());
  const size_t count = nanoseconds_.size();
  return {.mean = Ratio(std::accumulate(nanoseconds_.begin(), nanoseconds_.end(), 0.0), count),
          .p50 = nanoseconds_[count / 2],
          .p99 = nanoseconds_[count * 99 / 100],
          .p999 = nanoseconds_[count * 999 / 1000]};
}

bool Eventually(double seconds, const std::function<bool()>& done) {
  for (const Stopwatch watch; !done();) {
    if (watch.seconds() > seconds) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

uint64_t DirectoryBytes(const fs::path& dir) {
  constexpr uint64_t kStatBlockBytes = 512;
  uint64_t bytes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(dir)) {
    struct stat info = {};
    if (stat(entry.path().c_str(), &info) == 0) bytes += info.st_blocks * kStatBlockBytes;
  }
  return bytes;
}

uint64_t KernelFigureBytes(const fs::path& file, std::string_view name) {
  const std::string label = std::string(name) + ":";
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(label)) return std::stoull(line.substr(label.size())) * 1024;
  }
  throw std::runtime_error(file.string() + " has no " + label);
}

uint64_t BytesReceivedFrom(std::string_view address) {
  const int port = std::stoi(std::string(address.substr(address.rfind(':') + 1)));
  uint64_t bytes = 0;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    sockaddr_in6 peer = {};  // An IPv4 address has its port in the same place.
    socklen_t peer_size = sizeof peer;
    tcp_info info = {};
    socklen_t info_size = sizeof info;
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &peer_size) == 0 &&
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &info_size) == 0 &&
        ntohs(peer.sin6_port) == port) {
      bytes += info.tcpi_bytes_received;
    }
  }
  return bytes;
}

ScratchDir::ScratchDir() {
  std::string name = fs::temp_directory_path() / "qs-bench-XXXXXX";
  Require(mkdtemp(name.data()) != nullptr, "cannot create " + name);
  path_ = name;
}

ScratchDir::~ScratchDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace qs::bench

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "bench/proxy.h"

namespace qs::bench {
namespace {

constexpr char kUsage[] = R"(usage: bench_proxy COMMAND [FILE]

  read-back RECORDS     read every key back, byte for byte, through a new proxy
  hit-ratio TRACE       the eviction policy beside exact LRU, with 1%, 5% and 20% cached
  real-hit-ratio TRACE  a real proxy beside the simulated policy, with 5% cached
  disk [RECORDS]        a proxy's directory beside a replica's, with 1% cached
  limits                the disk that values take under a stream of misses
  compression RECORDS   large text values on disk and on the wire
  tail                  a proxy's latency beside a replica's, also while it evicts
  miss                  one miss beside an empty gRPC call
  relays TRACE [N]      eight proxies with three relays and without, on the first N requests

RECORDS is JSON Lines: {"key": ..., "value": ...} or {"key": ..., "value_base64": ...}.
TRACE has one requested key a line. Either may be compressed, as NAME.zst.
)";

// Returns false if `arguments` name no benchmark.
bool Run(const std::vector<std::string>& arguments) {
  const Synthetic generated = {.keys = 1'000'000, .value_bytes = 500};
  const auto is = [&](const char* command, size_t files) {
    return arguments.size() == 1 + files && arguments[0] == command;
  };
  if (is("read-back", 1)) {
    ReadBack(arguments[1]);
  } else if (is("hit-ratio", 1)) {
    HitRatios(arguments[1]);
  } else if (is("real-hit-ratio", 1)) {
    RealHitRatio(arguments[1], 0.05);
  } else if (is("disk", 1)) {
    DiskUse(arguments[1]);
  } else if (is("disk", 0)) {
    DiskUse(generated);
  } else if (is("limits", 0)) {
    Limits();
  } else if (is("compression", 1)) {
    Compression(arguments[1]);
  } else if (is("tail", 0)) {
    TailLatency(generated);
  } else if (is("miss", 0)) {
    MissLatency();
  } else if (is("relays", 1) || is("relays", 2)) {
    RelayTiers(arguments[1], arguments.size() > 2 ? std::stoull(arguments[2]) : 0);
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace qs::bench

int main(int argc, char** argv) try {
  if (qs::bench::Run({argv + 1, argv + argc})) return 0;
  std::fputs(qs::bench::kUsage, stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

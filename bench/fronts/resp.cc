#include <algorithm>
#include <string>
#include <vector>

#include "bench/compare/goals.h"
#include "bench/fronts/fronts.h"
#include "bench/fronts/load.h"
#include "bench/peers/redis.h"
#include "bench/support/data.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "fmt/core.h"

namespace qs::bench {

void CompareResp(size_t keys) {
  constexpr size_t kConnections = 50;  // As redis-benchmark has.
  constexpr size_t kDeepest = 64;
  Require(keys >= kDeepest, "give at least 64 keys");
  const ScratchDir scratch;
  const Synthetic data = {.keys = keys, .value_bytes = 290};
  FrontEnd qs(scratch.path(), "resp");
  Redis redis(scratch.path() / "redis");
  TimeBatches(data, [&](const Batch& batch) {
    Must(qs.client().Write(batch));
    redis.Write(batch);
  });
  qs.Settle();
  std::vector<Endpoint> endpoints = {qs.endpoint(), {redis.port(), redis.pid()}};
  endpoints[0].greeting = fmt::format("AUTH {}\r\n", qs.token());

  const std::vector<uint32_t> order = Shuffled(keys, 1);
  std::string requests;
  for (const uint32_t number : order) {
    requests += fmt::format("*2\r\n$3\r\nGET\r\n${}\r\n{}\r\n", kKeyBytes, data.Key(number));
  }
  const size_t request_bytes = requests.size() / keys;
  const std::string head = fmt::format("${}\r\n", data.value_bytes);
  const size_t reply_bytes = head.size() + data.value_bytes + 2;
  size_t position = 0;
  Traffic traffic;
  traffic.next = [&] {
    if (position + traffic.depth > keys) position = 0;
    position += traffic.depth;
    return std::string_view(requests).substr((position - traffic.depth) * request_bytes,
                                             traffic.depth * request_bytes);
  };

  // Some values are checked in full here. The timed rounds check only each reply's length.
  traffic.requests = std::min<size_t>(keys, 1000);
  traffic.reply_bytes = [&](std::string_view reply) -> size_t {
    if (reply.size() < reply_bytes) return 0;
    Require(reply == head + data.At(order[position - 1]).value + "\r\n", "a value is wrong");
    return reply_bytes;
  };
  for (const Endpoint& endpoint : endpoints) Drive(endpoint, traffic);
  traffic.reply_bytes = [&](std::string_view reply) -> size_t {
    if (reply.size() < reply_bytes) return 0;
    Require(reply.starts_with(head), "a reply is not the value");
    return reply_bytes;
  };

  Table table({"depth", "qs, GETs a second", "Redis", "qs, server µs a GET", "Redis"});
  Goals goals;
  traffic.connections = kConnections;
  for (const size_t depth : {size_t{1}, kDeepest}) {
    traffic.depth = depth;
    traffic.requests = depth == 1 ? keys / 3 : keys * 2;
    const std::vector<Cost> costs = DriveInTurns(endpoints, traffic);
    table.Add({std::to_string(depth), Figure(1e6 / costs[0].wall), Figure(1e6 / costs[1].wall),
               Figure(costs[0].server_cpu), Figure(costs[1].server_cpu)});
    goals.AtLeast(fmt::format("RESP GETs at depth {}, times Redis's rate", depth),
                  depth == 1 ? 1 : 2, {costs[1].wall / costs[0].wall});
  }
  table.Print();
  goals.Print();
}

}  // namespace qs::bench

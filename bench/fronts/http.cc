#include <algorithm>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "bench/compare/goals.h"
#include "bench/fronts/fronts.h"
#include "bench/fronts/load.h"
#include "bench/support/data.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "fmt/core.h"

namespace qs::bench {
namespace {

namespace fs = std::filesystem;

size_t ResponseBytes(std::string_view input) {
  constexpr std::string_view kLength = "\r\nContent-Length: ";
  const size_t head_bytes = input.find("\r\n\r\n");
  if (head_bytes == std::string_view::npos) return 0;
  Require(input.starts_with("HTTP/1.1 200"), input.substr(0, 1000));
  const size_t length = input.substr(0, head_bytes).find(kLength);
  if (length == std::string_view::npos) return input.ends_with("\r\n0\r\n\r\n") ? input.size() : 0;
  const size_t size =
      head_bytes + 4 + std::stoull(std::string(input.substr(length + kLength.size(), 12)));
  return size <= input.size() ? size : 0;
}

std::string Request(const FrontEnd& server, std::string_view method, std::string_view target,
                    std::string_view body = {}) {
  const std::string about_body =
      fmt::format("Content-Type: application/json\r\nContent-Length: {}\r\n", body.size());
  return fmt::format("{} {} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n{}\r\n{}",
                     method, target, server.token(), body.empty() ? "" : about_body, body);
}

// One process, so that all of nginx's CPU time is counted, as all of qs's is. It logs nothing,
// keeps the file open and closes no connection.
std::vector<std::string> NginxCommand(const fs::path& dir, int port, bool sendfile) {
  std::ofstream(dir / "nginx.conf") << fmt::format(
      R"(daemon off; master_process off; pid nginx.pid; error_log stderr;
      events {{ worker_connections 1024; }}
      http {{
        access_log off; sendfile {0}; tcp_nopush {0}; keepalive_requests 1000000000;
        open_file_cache max=16; default_type application/octet-stream;
        client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
        uwsgi_temp_path tmp; scgi_temp_path tmp;
        server {{ listen 127.0.0.1:{1}; root .; }}
      }})",
      sendfile ? "on" : "off", port);
  return {"nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr"};
}

// Of a route: what is asked, and its milliseconds.
using Timings = std::vector<std::pair<std::string, double>>;

Timings TimeEachRoute(size_t keys) {
  const ScratchDir scratch;
  const Synthetic data = {.keys = keys, .value_bytes = 100};
  FrontEnd server(scratch.path(), "http");
  Load(server.client(), data);
  const size_t items = keys / 100;
  const size_t large_bytes = keys * 10;
  const auto large = [&](uint64_t version) {
    return Synthetic{.keys = 1, .value_bytes = large_bytes, .version = version}.At(0).value;
  };
  const auto batch = [&](size_t number) {
    std::string body;
    for (size_t i = 0; i < items; ++i) {
      body += fmt::format(R"({}{{"op":"put","key":"b{}/{}","value_base64":"{}"}})",
                          i == 0 ? R"({"operations":[)" : ",", number, i,
                          absl::Base64Escape(data.At(i).value));
    }
    return body + "]}";
  };
  Must(server.client().Write(Batch().Put("large", large(0)).Put("small", "v")));
  server.Settle();

  Timings timings;
  const auto time = [&](std::string name, const std::function<std::string(size_t)>& request) {
    constexpr size_t kCalls = 21;
    std::vector<double> milliseconds(kCalls);
    for (size_t call = 0; call < kCalls; ++call) {
      const std::string bytes = request(call);
      const Traffic one = {.next = [&]() -> std::string_view { return bytes; },
                           .reply_bytes = ResponseBytes};
      milliseconds[call] = Drive(server.endpoint(), one).wall / 1000;
    }
    std::ranges::sort(milliseconds);
    timings.emplace_back(std::move(name), milliseconds[kCalls / 2]);
  };
  const auto time_get = [&](std::string name, const std::string& target) {
    time(std::move(name), [&](size_t) { return Request(server, "GET", target); });
  };
  const auto time_batch = [&](std::string name, const std::function<std::string(size_t)>& body) {
    time(std::move(name), [&](size_t n) { return Request(server, "POST", "/v1/batch", body(n)); });
  };

  const size_t candidates = std::min<size_t>(keys / 10'000, 1000);
  std::string first = fmt::format("/v1/first?key{}=small", candidates);
  for (size_t i = 0; i < candidates; ++i) first += fmt::format("&key{0}=no{0}", i);
  time_get("GET of a small value", "/v1/kv/small");
  time_get(fmt::format("GET of {} bytes", large_bytes), "/v1/kv/large");
  time_get(fmt::format("first of {} keys", candidates + 1), first);
  time_get("current", "/v1/current");
  time_get(fmt::format("scan of {} keys", items), fmt::format("/v1/scan?limit={}", items));
  time("PUT of a small value",
       [&](size_t n) { return Request(server, "PUT", fmt::format("/v1/kv/s{}", n), "v"); });
  time("DELETE", [&](size_t n) { return Request(server, "DELETE", fmt::format("/v1/kv/s{}", n)); });
  time(fmt::format("PUT of {} bytes", large_bytes),
       [&](size_t n) { return Request(server, "PUT", "/v1/kv/large", large(n + 1)); });
  time_batch(fmt::format("batch of {} puts", items), batch);
  time_get(fmt::format("watch, with contents of {} keys", items),
           "/v1/watch?prefix=b0/&timeout=0s");
  time_batch(fmt::format("delete of a prefix of {} keys", items), [](size_t n) {
    return fmt::format(R"({{"operations":[{{"op":"delete_prefix","prefix":"b{}/"}}]}})", n);
  });
  return timings;
}

}  // namespace

void CompareHttp(size_t requests) {
  Require(requests > 0, "give at least one request");
  const ScratchDir scratch;
  const std::string value = Synthetic{.keys = 1, .value_bytes = 290}.At(0).value;
  FrontEnd qs(scratch.path(), "http");
  Must(qs.client().Write(Batch().Put("hot", value)));
  const std::string request = Request(qs, "GET", "/v1/kv/hot");

  // For a small file either setting may be the faster, and that one counts.
  std::vector<Endpoint> endpoints = {qs.endpoint()};
  std::vector<std::unique_ptr<Process>> peers;
  for (const bool sendfile : {false, true}) {
    const fs::path dir = scratch.path() / fmt::format("nginx-{}", sendfile);
    fs::create_directories(dir / "v1/kv");
    std::ofstream(dir / "v1/kv/hot", std::ios::binary) << value;
    const int port = FreePort();
    Process& nginx = *peers.emplace_back(
        std::make_unique<Process>(NginxCommand(dir, port, sendfile), dir / "log"));
    const auto listens = [&] {
      nginx.RequireRunning();
      return fs::exists(dir / "nginx.pid");
    };
    Require(Eventually(60, listens), "nginx did not start");
    endpoints.push_back({port, nginx.pid()});
  }
  qs.Settle();

  const std::vector<Cost> costs = DriveInTurns(
      endpoints, {.connections = 50,
                  .requests = requests,
                  .next = [&]() -> std::string_view { return request; },
                  .reply_bytes =
                      [&](std::string_view input) {
                        const size_t size = ResponseBytes(input);
                        Require(size == 0 || input.ends_with(value), "a body is wrong");
                        return size;
                      }});
  Table table({"", "server µs a GET", "GETs a second"});
  size_t row = 0;
  for (const char* name : {"qs", "nginx", "nginx with sendfile"}) {
    table.Add({name, Figure(costs[row].server_cpu), Figure(1e6 / costs[row].wall)});
    ++row;
  }
  table.Print();
  Goals goals;
  goals.AtMost("server CPU for an HTTP GET, times nginx's", 1.25,
               {costs[0].server_cpu / std::min(costs[1].server_cpu, costs[2].server_cpu)});
  goals.Print();
}

void TimeRoutes(size_t keys) {
  Require(keys >= 100 && keys <= 160'000, "give from 100 to 160,000 keys");
  const Timings small = TimeEachRoute(keys);
  const Timings large = TimeEachRoute(keys * 10);
  Table table(
      {fmt::format("{} keys", keys), "ms", fmt::format("{} keys", keys * 10), "ms", "ratio"});
  for (size_t i = 0; i < small.size(); ++i) {
    table.Add({small[i].first, Figure(small[i].second), large[i].first, Figure(large[i].second),
               Figure(large[i].second / small[i].second)});
  }
  table.Print();
}

}  // namespace qs::bench

// A service with a proxy inside it, which finds the registrable domains of host names. It answers
// each command on standard input with one line, and stops at the end of its input.
//
//   domain HOST   the registrable domain, and where the lookups were answered
//   time KEY      how long a Get of KEY takes
//   wait INDEX    the time at which the write INDEX became readable
//
// Given an ATTACH_ADDRESS, it lets other processes read its memory, as prefork.c does.
#include "qs/proxy.h"

#include <chrono>
#include <iostream>
#include <memory>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "or_exit.h"
#include "qs/attach_server.h"

namespace {

using Clock = std::chrono::steady_clock;

// The algorithm of publicsuffix.org: the longest rule that matches is the public suffix, and the
// registrable domain has one label more. Most of the keys that it tries are absent.
absl::StatusOr<std::string> RegistrableDomain(qs::Reader& rules, const std::string& host) {
  std::string longer = "(a public suffix)";
  for (std::string name = host;;) {
    const size_t dot = name.find('.');
    const std::string parent = dot == std::string::npos ? "" : name.substr(dot + 1);
    for (const std::string& key : {"!" + name, name, "*." + parent}) {
      const qs::Result rule = rules.Get(key);
      if (!rule.ok()) return rule.status();
      if (rule->has_value()) return key.starts_with('!') ? name : longer;
    }
    if (parent.empty()) return longer;  // An unlisted top-level domain is a public suffix too.
    longer = name;
    name = parent;
  }
}

absl::StatusOr<std::string> Domain(qs::Proxy& proxy, const std::string& host) {
  const qs::NodeStats before = OrExit(proxy.Stats());
  const Clock::time_point start = Clock::now();
  const auto domain = RegistrableDomain(proxy, absl::AsciiStrToLower(absl::StripSuffix(host, ".")));
  const std::chrono::duration<double, std::micro> elapsed = Clock::now() - start;
  if (!domain.ok()) return domain.status();

  const qs::NodeStats after = OrExit(proxy.Stats());
  const auto absent = [](const qs::NodeStats& s) { return s.absent_by_filter + s.absent_by_disk; };
  const auto cached = [](const qs::NodeStats& s) { return s.hot_hits + s.disk_hits; };
  return absl::StrCat(*domain, "\t", absent(after) - absent(before), " absent, ",
                      cached(after) - cached(before), " cached, ", after.misses - before.misses,
                      " fetched in ", static_cast<int>(elapsed.count()), " us");
}

absl::StatusOr<std::string> Time(qs::Proxy& proxy, const std::string& key) {
  constexpr int kReads = 1'000'000;
  const Clock::time_point start = Clock::now();
  for (int i = 0; i < kReads; ++i) {
    if (const qs::Result result = proxy.Get(key); !result.ok()) return result.status();
  }
  return absl::StrCat((Clock::now() - start) / std::chrono::nanoseconds(kReads), " ns");
}

absl::StatusOr<std::string> Wait(qs::Proxy& proxy, const std::string& number) {
  qs::Index index = 0;
  if (!absl::SimpleAtoi(number, &index)) return absl::InvalidArgumentError("no index: " + number);
  if (absl::Status status = proxy.WaitFor(index, absl::Seconds(10)); !status.ok()) return status;
  return absl::StrCat("readable at ", absl::ToUnixMicros(absl::Now()));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4 && argc != 5) {
    std::cerr << "usage: example_proxy DIR TOKEN_FILE UPSTREAM [ATTACH_ADDRESS]\n";
    return 2;
  }
  const auto proxy = OrExit(qs::Proxy::Open({
      .dir = argv[1],
      .upstreams = {argv[3]},
      .security = {.token_file = argv[2]},
      // By default a proxy keeps the last five minutes' values, which in the demo is all of them.
      .cache = {.window = absl::ZeroDuration()},
      .node = {.attachable = argc == 5},
  }));
  OrExit(proxy->WaitUntilReady(absl::Seconds(30)));
  OrExit(proxy->Compact());  // Only so that the demo compares settled directories.
  std::unique_ptr<qs::AttachServer> attach;
  if (argc == 5) attach = OrExit(qs::AttachServer::Start({.listen = argv[4]}, *proxy));
  std::cout << "ready at index " << proxy->index() << std::endl;

  for (std::string command, argument; std::cin >> command >> argument;) {
    absl::StatusOr<std::string> answer = absl::InvalidArgumentError("no command: " + command);
    if (command == "domain") answer = Domain(*proxy, argument);
    if (command == "time") answer = Time(*proxy, argument);
    if (command == "wait") answer = Wait(*proxy, argument);
    std::cout << (answer.ok() ? *answer : "error\t" + answer.status().ToString()) << std::endl;
  }
}
